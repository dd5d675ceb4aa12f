//! The `getopts` builtin.

use crate::options::takes_value;
use crate::shell::Shell;
use crate::status::{FAILURE, SUCCESS, Status};
use crate::text::{Text, computed, first_unknown, string};

impl Shell<'_> {
    pub(crate) fn getopts(&mut self, arguments: &[Text]) -> Status {
        self.next_option(arguments).unwrap_or_else(|| self.read_unknown("getopts", arguments))
    }

    /// None where that depends on something unknown.
    fn next_option(&mut self, arguments: &[Text]) -> Option<Status> {
        let [known, name, given @ ..] = arguments else { return None };
        let (known, name) = (string(known), string(name));
        let words = if given.is_empty() { self.state.arguments.clone() } else { given.to_vec() };
        let index = self.state.variable("OPTIND").and_then(|variable| variable.get("0"));
        let mut index =
            index.map_or(Some(1), |text| string(text).parse::<usize>().ok())?.clamp(1, words.len() + 1);
        let word = words.get(index - 1).cloned().unwrap_or_default();
        if first_unknown(&word).is_some() {
            return None;
        }
        let ends_options = string(&word) == "--";
        if word.len() < 2 || word[0].ch != '-' || ends_options {
            self.set("OPTIND", computed(index + usize::from(ends_options)));
            self.set(&name, computed('?'));
            return Some(FAILURE);
        }

        // One word may hold several options, as `-xv` does.
        let position = self
            .state
            .option_position
            .take()
            .filter(|&(own_index, at)| own_index == index && at < word.len());
        let at = position.map_or(1, |(_, at)| at);
        let (letter, attached) = (word[at].ch, &word[at + 1..]);
        let takes_value = takes_value(&known, letter);
        let mut value = None;
        if attached.is_empty() {
            index += 1;
            if takes_value == Some(true) {
                value = words.get(index - 1).cloned();
                index += usize::from(value.is_some());
            }
        } else if takes_value == Some(true) {
            value = Some(attached.to_vec());
            index += 1;
        } else {
            self.state.option_position = Some((index, at + 1));
        }

        // A leading colon asks for errors to be told through the variables.
        let offender = known.starts_with(':').then(|| computed(letter));
        let (found, value) = match (takes_value, value) {
            (None, _) => ('?', offender),
            (Some(true), None) => (if offender.is_some() { ':' } else { '?' }, offender),
            (Some(_), value) => (letter, value),
        };
        self.set("OPTIND", computed(index));
        self.set(&name, computed(found));
        self.state.variables.remove("OPTARG");
        if let Some(value) = value {
            self.set("OPTARG", value);
        }
        Some(SUCCESS)
    }
}
