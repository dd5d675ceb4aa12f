//! Other programs and the paths that they are given: noted, and never started.

use std::path::{Component, Path, PathBuf};

use anyhow::Result;

use crate::document::{chars_of, path_of};
use crate::filters;
use crate::options::Options;
use crate::shell::Shell;
use crate::status::{SUCCESS, Status};
use crate::text::{
    self, Cell, MAIN_FILE, START_FOLDER, Text, base_name, computed, first_unknown, joined, placeholder,
    string,
};
use crate::trace::Invocation;

const MAX_PATH_CHARS: usize = 4096;
/// How much of a command a message shows.
const MAX_SHOWN_CHARS: usize = 60;

impl Shell<'_> {
    pub(crate) fn program(&mut self, words: &[Text]) -> Result<Status> {
        let name = base_name(&words[0]);
        if name == "tee" {
            self.note_tee(&words[1..]);
        }
        // A `sort` in any other folder may be anything.
        let is_systems =
            ["", "/bin/", "/usr/bin/"].iter().any(|folder| string(&words[0]) == format!("{folder}{name}"));
        if is_systems && let Some(status) = self.print_known_output(&name, &words[1..]) {
            return Ok(status);
        }
        let starts_programs = (self.conventions.starts_programs)(&words[0]);
        let runs_code =
            |word: &Text| ["bash", "sh", self.conventions.submitter].contains(&base_name(word).as_str());
        match words.iter().position(runs_code) {
            Some(at) if at == 0 || starts_programs => {
                let files = self.trace.files.len();
                self.child_shell(words, at)?;
                // A wrapper's script that is not here may lie in a container, or on another host.
                let names_script = words.get(at + 1).is_some_and(|word| string(word).ends_with(".sh"));
                if at > 0 && names_script && self.trace.files.len() == files {
                    self.note_invocation(words);
                }
            }
            _ if starts_programs => self.note_invocation(words),
            _ if string(&words[0]).starts_with("--") => {
                let warning = format!("{name} is run as a command: the `\\` chain above it is broken");
                self.trace.warnings.push((self.place, warning));
            }
            _ if name.ends_with(".sh") => self.child_script(words, None)?,
            _ => {}
        }
        let shown: String = string(&joined(words)).chars().take(MAX_SHOWN_CHARS).collect();
        let unknown = self.unknown(format!("the result of `{}`", shown.replace(text::is_placeholder, "…")));
        self.print(placeholder(unknown));
        Ok(Status::Unknown(unknown))
    }

    fn note_invocation(&mut self, words: &[Text]) {
        let exported = self.state.variables.iter().filter(|(_, variable)| variable.exported);
        self.trace.invocations.push(Invocation {
            words: [self.wrapper.as_slice(), words].concat(),
            place: self.place,
            folder: self.state.folder.clone(),
            exported: exported.map(|(name, variable)| (name.clone(), variable.clone())).collect(),
        });
    }

    /// None where only running the program could tell its output.
    fn print_known_output(&mut self, name: &str, arguments: &[Text]) -> Option<Status> {
        if let Some(path) = self.path_output(name, arguments) {
            self.print_line(path);
            return Some(SUCCESS);
        }
        let output = filters::output_of(name, arguments, self.state.input.as_deref())?;
        if output.has_read_input {
            self.expanded += self.state.input.as_mut().map_or(0, |input| input.drain(..).count());
        }
        // What failed to print its part may have failed the pipeline.
        let status = first_unknown(&output.text).map_or(Status::Known(output.succeeds), Status::Unknown);
        self.print(output.text);
        Some(status)
    }

    fn path_output(&mut self, name: &str, arguments: &[Text]) -> Option<Text> {
        let options = match name {
            "dirname" | "basename" => Options::parse(arguments, "")?,
            "realpath" => Options::parse(arguments, "emsLP")?,
            // Without one of these it prints only what a link holds.
            "readlink" => {
                Options::parse(arguments, "efm").filter(|options| "efm".chars().any(|c| options.has(c)))?
            }
            _ => return None,
        };
        match (name, options.operands) {
            ("dirname", [path]) => {
                self.note_cut(path);
                folder_of(path)
            }
            ("basename", [path]) => last_part(path).map(<[Cell]>::to_vec),
            ("basename", [path, suffix]) if first_unknown(suffix).is_none() => {
                let name = last_part(path)?;
                let has_suffix = name.len() > suffix.len() && string(name).ends_with(&string(suffix));
                Some(name[..name.len() - if has_suffix { suffix.len() } else { 0 }].to_vec())
            }
            (_, [path]) if !string(path).starts_with('/') => Some(self.absolute(path)),
            // Links can be followed only in a path that is here.
            (_, [path]) if first_unknown(path).is_none() => {
                let real =
                    chars_of(path_of(&string(path)).canonicalize().ok()?.as_os_str().as_encoded_bytes());
                Some(if real == string(path) { path.clone() } else { computed(real) })
            }
            _ => None,
        }
    }

    /// Notes that another path is made from this one.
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

    pub(crate) fn absolute(&self, path: &[Cell]) -> Text {
        match path.first() {
            Some(first) if first.ch == '/' || first.unknown().is_some() => path.to_vec(),
            _ => [&self.state.folder, &computed('/'), path].concat(),
        }
    }

    pub(crate) fn find_file(&self, name: &[Cell]) -> Option<PathBuf> {
        let path = self.absolute(name);
        let (first, rest) = path.split_first().filter(|_| !name.is_empty())?;
        if first_unknown(rest).is_some() {
            return None;
        }
        let candidates = match first.unknown() {
            None => vec![path_of(&string(&path))],
            Some(START_FOLDER) => {
                let relative = path_of(string(rest).trim_start_matches('/'));
                let without_dots =
                    |path: PathBuf| path.components().filter(|part| *part != Component::CurDir).collect();
                self.likely_start_folders(&relative)?
                    .iter()
                    .map(|folder| without_dots(folder.join(&relative)))
                    .collect()
            }
            Some(_) => Vec::new(),
        };
        candidates.into_iter().find(|path| path.is_file() || self.edited_file(path).is_some())
    }

    /// Where a script that names `relative` may be started, the likeliest first.
    fn likely_start_folders(&self, relative: &Path) -> Option<Vec<PathBuf>> {
        let script = &self.trace.files[MAIN_FILE].0;
        let mut folders = Vec::new();
        folders.extend(self.inputs.workspace.as_ref().map(|workspace| workspace.start_folder.clone()));
        folders.push(script.parent()?.to_owned());
        // `examples/env.sh` is written for a start from a folder above the script's.
        let absolute_script = std::path::absolute(script).ok()?;
        for above in absolute_script.ancestors().skip(2) {
            if relative.iter().next().is_some_and(|top| absolute_script.starts_with(above.join(top))) {
                folders.push(above.to_owned());
            }
        }
        folders.push(PathBuf::new());
        Some(folders)
    }
}

/// The file's name, where that is known.
fn last_part(path: &[Cell]) -> Option<&[Cell]> {
    let name = without_final_slashes(path).rsplit(|cell| cell.ch == '/').next()?;
    // The reader's `pwd` keeps the dots that bash would have resolved.
    (!name.is_empty() && first_unknown(name).is_none() && !string(name).ends_with('.')).then_some(name)
}

fn without_final_slashes(path: &[Cell]) -> &[Cell] {
    &path[..path.iter().rposition(|cell| cell.ch != '/').map_or(0, |last| last + 1)]
}

fn folder_of(path: &[Cell]) -> Option<Text> {
    let Some(name) = last_part(path) else {
        return (first_unknown(path) == Some(START_FOLDER)).then(|| [path, &computed("/..")].concat());
    };
    let folder = &path[..without_final_slashes(path).len() - name.len()];
    Some(match (folder, without_final_slashes(folder)) {
        ([], _) => computed('.'),
        (root, []) => root[..1].to_vec(),
        (_, folder) => folder.to_vec(),
    })
}
