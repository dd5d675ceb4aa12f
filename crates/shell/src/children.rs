//! Other shell code that a script runs: sourced files, and new shells.

use std::path::PathBuf;

use anyhow::Result;

use crate::document::Document;
use crate::environments::{is_known_environment, is_named_like_environment};
use crate::record::Load;
use crate::shell::Shell;
use crate::source::Source;
use crate::state::{State, Variable, own_variables};
use crate::status::{SUCCESS, Status};
use crate::text::{self, Cell, MAIN_FILE, Text, base_name, computed, string};

impl Shell<'_> {
    /// Follows `bash -c CODE`, `bash FILE` and code on standard input. `words[at]` is the shell, or the
    /// scheduler's submitter.
    pub(crate) fn child_shell(&mut self, words: &[Text], at: usize) -> Result<()> {
        let rest = &words[at + 1..];
        let takes_code = |word: &Text| {
            let word = string(word);
            word.starts_with('-') && !word.starts_with("--") && word.ends_with('c')
        };
        let outer = self.wrapper.len();
        self.wrapper.extend_from_slice(&words[..at]);
        let submitted_with = (base_name(&words[at]) == self.conventions.submitter).then_some(rest);
        let code_option = rest.iter().position(takes_code).filter(|_| submitted_with.is_none());
        let names_script = |word: &Text| {
            let name = string(word);
            !name.starts_with('-') && (name.ends_with(".sh") || self.find_file(word).is_some())
        };
        if let Some([_, code, arguments @ ..]) = code_option.map(|option| &rest[option..]) {
            self.child(code.clone(), arguments, None)?;
        } else if let Some(file) = rest.iter().position(names_script) {
            self.child_script(&rest[file..], submitted_with.map(|_| &rest[..file]))?;
        } else if let Some(code) = self.state.input.take().filter(|code| starts_as_known_text(code)) {
            self.child(code, &[], submitted_with)?;
        }
        self.wrapper.truncate(outer);
        Ok(())
    }

    /// `submitted_with` holds the submitter's options, where the script goes to the scheduler.
    pub(crate) fn child_script(&mut self, words: &[Text], submitted_with: Option<&[Text]>) -> Result<()> {
        self.trace.started_paths.extend(words[0].last().map(Cell::trail));
        // A script that submits itself is already being read.
        let is_new =
            |path: &PathBuf| path.canonicalize().ok() != self.trace.files[MAIN_FILE].0.canonicalize().ok();
        let Some(path) = self.find_file(&words[0]).filter(is_new) else { return Ok(()) };
        let Ok(code) = self.load_file(&words[0], path, false) else { return Ok(()) };
        self.child(code, words, submitted_with)
    }

    /// Reads code as a new shell would, which sees exported variables only. `arguments` start at `$0`.
    fn child(&mut self, code: Text, arguments: &[Text], submitted_with: Option<&[Text]>) -> Result<()> {
        let mut variables = self.state.variables.clone();
        variables.retain(|_, variable| variable.exported);
        for word in &self.wrapper {
            if let Some(equals) = word.iter().position(|cell| cell.ch == '=') {
                variables.insert(string(&word[..equals]), Variable::exported(word[equals + 1..].to_vec()));
            }
        }
        if let Some(options) = submitted_with {
            let options: Vec<String> = options.iter().map(|word| string(word)).collect();
            for (name, value) in (self.conventions.job_variables)(&string(&code), &options) {
                variables.insert(name, Variable::exported(computed(value)));
            }
        }
        let script_name = arguments.first().cloned().unwrap_or_else(|| computed("bash"));
        variables.extend(own_variables(&script_name));
        let child = State {
            variables,
            script_name,
            arguments: arguments.get(1..).unwrap_or_default().to_vec(),
            folder: self.state.folder.clone(),
            functions: self.state.functions.clone(),
            unread_code: self.state.unread_code,
            ..State::default()
        };
        let parent = std::mem::replace(&mut self.state, child);
        let departed = self.departed.len();
        let place = self.place;
        self.run_new_code(code)?;
        self.departed.truncate(departed);
        self.state = parent;
        self.place = place;
        Ok(())
    }

    pub(crate) fn source(&mut self, arguments: &[Text]) -> Result<Status> {
        let [name, arguments @ ..] = arguments else { return Ok(Status::Known(false)) };
        self.note_cut(name);
        let found = self.find_file(name);
        let is_beside = found.is_some() && !string(name).starts_with('/');
        let is_environment = !is_beside && is_named_like_environment(&base_name(name));
        if self.is_recording() && is_known_environment(&string(name)) {
            return Ok(SUCCESS);
        }
        if is_environment {
            if let Some(path) = found.filter(|_| self.is_recording()) {
                self.record_unread(name, path);
            }
            return Ok(SUCCESS);
        }
        let Some(path) = found else {
            let name = string(name).replace(text::is_placeholder, "…");
            return Ok(Status::Unknown(
                self.skip_code(format!("the sourced file {name}, which was not found")),
            ));
        };
        let code = self.load_file(name, path, true).map_err(|error| self.error(format_args!("{error:#}")))?;
        let command = self.trace.sourced_at.get(&self.place.file).copied().unwrap_or(self.place);
        self.trace.sourced_at.insert(self.trace.files.len() - 1, command);

        let outer_name = self.state.variables.insert("BASH_SOURCE".into(), Variable::scalar(name.clone()));
        let outer_arguments =
            (!arguments.is_empty()).then(|| std::mem::replace(&mut self.state.arguments, arguments.to_vec()));
        let mark = self.departed.len();
        let status = self.run_new_code(code)?;
        self.end_function(mark);
        self.state.restore([("BASH_SOURCE".to_owned(), outer_name)]);
        if let Some(arguments) = outer_arguments {
            self.state.arguments = arguments;
        }
        Ok(status)
    }

    /// Passes over code that cannot be read. From here on, a variable that seems unset is unknown.
    pub(crate) fn skip_code(&mut self, what: String) -> usize {
        let warning = format!("{what}: variables set before this line are taken to keep their values");
        self.trace.warnings.push((self.place, warning));
        let unknown = self.unknown(what);
        self.state.unread_code = Some(unknown);
        unknown
    }

    /// The code of the file that `word` names.
    fn load_file(&mut self, word: &Text, path: PathBuf, is_sourced: bool) -> Result<Text> {
        let document = match self.edited_file(&path) {
            Some(edited) => edited.clone(),
            None => Document::read(&path)?,
        };
        let file = self.trace.files.len();
        let code = text::written(file, &document.chars);
        self.expanded += document.chars.len();
        self.trace.files.push((path, document));
        self.trace.record.loads.push(Load { word: word.clone(), file, is_sourced });
        Ok(code)
    }

    /// Records the code of a file such as `~/.bashrc`. It says nothing about the model, so it is not
    /// followed, but a trial would run it.
    fn record_unread(&mut self, word: &Text, path: PathBuf) {
        if let Ok(code) = self.load_file(word, path, true)
            && Source::parse(code.clone()).is_ok()
        {
            self.record_code(&code);
        }
    }
}

/// What another program prints, as in `curl ... | bash`, is no code to follow.
fn starts_as_known_text(code: &[Cell]) -> bool {
    code.first().is_some_and(|first| first.unknown().is_none())
}
