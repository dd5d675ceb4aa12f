//! Giving a flag another value.

use profile_agent_shell::{Document, Span};

use super::edit::Edit;
use super::site::{Site, literal, with_quotes};
use crate::flags::FlagUse;

/// Changes the assignment that a flag's value comes from, as in `TP=8`.
pub fn at_variable(flag: &FlagUse, value: &str, document: &Document) -> Option<Edit> {
    let [word] = flag.values.as_slice() else { return None };
    let beside_flag = Site::of(flag, document)?.value()?;
    let assigned = literal(word)?;

    let is_in_assignment = |place: &Span| place.start <= assigned.start && assigned.end <= place.end;
    let first_use = word[0].trail().into_iter().find(|place| !is_in_assignment(place))?;
    // Through a second variable, the number may mean something else too: `PP=$NODES`.
    let is_used_directly = first_use.range() == beside_flag;
    is_used_directly.then(|| Edit::replace(assigned.range(), value))
}

/// Changes the value where it stands beside the flag.
pub fn at_flag(flag: &FlagUse, value: &str, document: &Document) -> Vec<Edit> {
    let Some(range) = Site::of(flag, document).and_then(|site| site.value()) else { return Vec::new() };
    let mut texts = quotings(value);
    let is_quoted_already = with_quotes(range.clone(), document) != range;
    if is_quoted_already {
        texts.insert(0, value.to_owned());
    }
    texts.into_iter().map(|text| Edit::replace(range.clone(), text)).collect()
}

/// The ways to write a value. Which is right depends on the quotes that are open where it goes.
pub(super) fn quotings(value: &str) -> Vec<String> {
    if value.chars().all(|c| c.is_ascii_alphanumeric() || ",._-".contains(c)) {
        return vec![value.to_owned()];
    }
    vec![format!("'{value}'"), format!("\\\"{value}\\\""), format!("\"{value}\""), value.to_owned()]
}
