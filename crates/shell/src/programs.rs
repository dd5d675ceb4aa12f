//! Other programs and other files: noted, followed where they are shell code, and never started.

use std::path::{Component, Path, PathBuf};

use anyhow::Result;

use super::arithmetic::decimal;
use super::environments::{is_known_environment, is_named_like_environment};
use super::source::Source;
use super::state::{State, Variable};
use super::steps::Load;
use super::text::{self, Cell, MAIN_FILE, Text, base_name, computed, first_unknown, joined, string};
use super::{Invocation, START_FOLDER, SUCCESS, Shell, Status, placeholder};
use crate::document::{Document, chars_of, path_of};

const MAX_PATH_CHARS: usize = 4096;
const MAX_SEQUENCE: i64 = 2000;

impl Shell<'_> {
    pub(crate) fn program(&mut self, words: &[Text], input: Option<Text>) -> Result<Status> {
        let name = base_name(&words[0]);
        if name == "dirname" {
            words[1..].iter().for_each(|path| self.note_cut(path));
        }
        if self.state.output.is_some()
            && let Some(line) = self.pure_output(&name, &words[1..], input.as_ref())?
        {
            self.print_line(line);
            return Ok(SUCCESS);
        }
        let starts_programs = self.conventions.starts_programs;
        let shell =
            words.iter().position(|word| matches!(base_name(word).as_str(), "bash" | "sh" | "sbatch"));
        match shell {
            Some(at) if at == 0 || starts_programs(&words[0]) => self.child_shell(words, at, input)?,
            _ if starts_programs(&words[0]) => {
                let words = [self.wrapper.as_slice(), words].concat();
                let exported = self.state.variables.iter().filter(|(_, variable)| variable.exported);
                self.trace.invocations.push(Invocation {
                    words,
                    place: self.place,
                    folder: self.state.folder.clone(),
                    exported: exported.map(|(name, variable)| (name.clone(), variable.clone())).collect(),
                });
            }
            _ if string(&words[0]).starts_with("--") => {
                let warning = format!("{name} is run as a command: the `\\` chain above it is broken");
                self.trace.warnings.push((self.place, warning));
            }
            _ if name == "tee" => self.note_tee(&words[1..]),
            _ if name.ends_with(".sh") => self.child_script(words)?,
            _ => {}
        }
        let shown: String = string(&joined(words)).chars().take(60).collect();
        let unknown = self.unknown(format!("the result of `{}`", shown.replace(text::is_placeholder, "…")));
        self.print(placeholder(unknown));
        Ok(Status::Unknown(unknown))
    }

    /// The output of the few programs whose result follows from their arguments.
    fn pure_output(&mut self, name: &str, arguments: &[Text], input: Option<&Text>) -> Result<Option<Text>> {
        let operands: Vec<&Text> = arguments.iter().filter(|word| !string(word).starts_with('-')).collect();
        let numbers: Option<Vec<i64>> = arguments.iter().map(|word| decimal(&string(word))).collect();
        let is_plain = |path: &Text| {
            path.iter().rev().take_while(|cell| cell.ch != '/').all(|cell| cell.unknown().is_none())
                && !string(path).ends_with(['/', '.'])
        };
        let slash = |path: &Text| path.iter().rposition(|cell| cell.ch == '/');
        Ok(match (name, operands.as_slice()) {
            ("dirname", [path]) if is_plain(path) => {
                Some(slash(path).map_or_else(|| computed('.'), |at| path[..at.max(1)].to_vec()))
            }
            ("dirname", [path]) if first_unknown(path) == Some(START_FOLDER) => {
                Some([path.to_vec(), computed("/..")].concat())
            }
            ("basename", [path]) if is_plain(path) => {
                Some(path[slash(path).map_or(0, |at| at + 1)..].to_vec())
            }
            ("realpath" | "readlink", [path]) if !string(path).starts_with('/') => Some(self.absolute(path)),
            ("realpath" | "readlink", [path]) if first_unknown(path).is_none() => {
                let real = path_of(&string(path)).canonicalize().ok();
                let real = real.map(|real| chars_of(real.as_os_str().as_encoded_bytes()));
                real.map(|real| if real == string(path) { path.to_vec() } else { computed(real) })
            }
            ("cat", []) => input.map(|body| body[..body.len().saturating_sub(1)].to_vec()),
            ("expr", _) if arguments.iter().all(|word| is_expr_word(&string(word))) => {
                Some(self.arithmetic_text(&joined(arguments))?)
            }
            ("seq", _) => match numbers.as_deref() {
                Some(&[last]) => sequence(1, last),
                Some(&[first, last]) => sequence(first, last),
                _ => None,
            }
            .map(|numbers| numbers.join(&Cell::computed('\n'))),
            _ => None,
        })
    }

    /// Follows `bash -c CODE`, `bash FILE` and `sbatch <<CODE`, where `words[at]` is the shell.
    fn child_shell(&mut self, words: &[Text], at: usize, input: Option<Text>) -> Result<()> {
        let rest = &words[at + 1..];
        let takes_code = |word: &Text| {
            let word = string(word);
            word.starts_with('-') && !word.starts_with("--") && word.ends_with('c')
        };
        let outer = self.wrapper.len();
        self.wrapper.extend_from_slice(&words[..at]);
        if let Some([_, code, arguments @ ..]) =
            rest.iter().position(takes_code).map(|option| &rest[option..])
        {
            self.child(code.clone(), arguments)?;
        } else if let Some(code) = input {
            self.child(code, &[])?;
        } else if let Some(file) = rest.iter().position(|word| !string(word).starts_with('-')) {
            self.child_script(&rest[file..])?;
        }
        self.wrapper.truncate(outer);
        Ok(())
    }

    fn child_script(&mut self, words: &[Text]) -> Result<()> {
        self.trace.started_paths.extend(words[0].last().map(Cell::trail));
        // A script that submits itself is already being read.
        let is_new =
            |path: &PathBuf| path.canonicalize().ok() != self.trace.files[MAIN_FILE].0.canonicalize().ok();
        let Some(path) = self.find_file(&words[0]).filter(is_new) else { return Ok(()) };
        let Ok(code) = self.load_file(&words[0], path, false) else { return Ok(()) };
        self.child(code, words)
    }

    /// Reads code as a new shell would, which sees exported variables only. `arguments` start at `$0`.
    fn child(&mut self, code: Text, arguments: &[Text]) -> Result<()> {
        let mut variables = self.state.variables.clone();
        variables.retain(|_, variable| variable.exported);
        for word in &self.wrapper {
            if let Some(equals) = word.iter().position(|cell| cell.ch == '=') {
                let value = Variable { exported: true, ..Variable::scalar(word[equals + 1..].to_vec()) };
                variables.insert(string(&word[..equals]), value);
            }
        }
        let script_name = arguments.first().cloned().unwrap_or_else(|| computed("bash"));
        variables.insert("BASH_SOURCE".into(), Variable::scalar(script_name.clone()));
        let child = State {
            variables,
            script_name,
            arguments: arguments.get(1..).unwrap_or_default().to_vec(),
            folder: self.state.folder.clone(),
            functions: self.state.functions.clone(),
            unread_code: self.state.unread_code,
            ..State::default()
        };
        let (parent, departed, place) =
            (std::mem::replace(&mut self.state, child), self.departed.len(), self.place);
        self.run_new_code(code)?;
        self.departed.truncate(departed);
        (self.state, self.place) = (parent, place);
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

    pub(crate) fn note_cut(&mut self, path: &[Cell]) {
        if path.len() > MAX_PATH_CHARS {
            return;
        }
        for piece in path.chunk_by(Cell::came_with) {
            let trail = piece[0].trail();
            self.expanded += trail.len();
            self.trace.cut_paths.insert(trail);
        }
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

    pub(crate) fn absolute(&self, path: &[Cell]) -> Text {
        match path.first() {
            Some(first) if first.ch == '/' || first.unknown().is_some() => path.to_vec(),
            _ => [&self.state.folder, &computed('/'), path].concat(),
        }
    }

    /// Unless it is known where the script is started, the likely folders are tried, its own first.
    pub(crate) fn find_file(&self, name: &[Cell]) -> Option<PathBuf> {
        let path = self.absolute(name);
        let (first, rest) = path.split_first().filter(|_| !name.is_empty())?;
        if first_unknown(rest).is_some() {
            return None;
        }
        let candidates = match first.unknown() {
            None => vec![path_of(&string(&path))],
            Some(START_FOLDER) => {
                let script = &self.trace.files[MAIN_FILE].0;
                let relative = path_of(string(rest).trim_start_matches('/'));
                let start = self.inputs.workspace.as_ref().map(|workspace| workspace.start_folder.clone());
                let mut folders = Vec::from_iter(start);
                folders.push(script.parent()?.to_owned());
                // `examples/env.sh` is written for a start from a folder above the script's.
                let above = std::path::absolute(script).ok()?;
                let holds_script = |folder: &&Path| {
                    relative.iter().next().is_some_and(|top| above.starts_with(folder.join(top)))
                };
                folders.extend(above.ancestors().skip(2).filter(holds_script).map(Path::to_owned));
                folders.push(PathBuf::new());
                folders
                    .iter()
                    .map(|folder| {
                        folder
                            .join(&relative)
                            .components()
                            .filter(|part| *part != Component::CurDir)
                            .collect()
                    })
                    .collect()
            }
            Some(_) => Vec::new(),
        };
        candidates.into_iter().find(|path| path.is_file() || self.edited_file(path).is_some())
    }
}

fn is_expr_word(word: &str) -> bool {
    decimal(word).is_some() || matches!(word, "+" | "-" | "*" | "/" | "%" | "(" | ")")
}

pub(crate) fn sequence(first: i64, last: i64) -> Option<Vec<Text>> {
    (last.checked_sub(first)? < MAX_SEQUENCE).then(|| (first..=last).map(computed).collect())
}
