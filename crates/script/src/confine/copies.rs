//! Has a trial read its own copy of each sourced or called script that had to be edited.

use std::path::PathBuf;

use anyhow::{Result, bail};
use profile_agent_shell::trail_of;

use super::Confinement;
use crate::launch::{flag_name, shown};
use crate::logs::file_name;
use crate::relocate::{asks_for_started_script, pinned_copy};
use crate::{Script, rewrite};

impl Confinement<'_> {
    pub fn use_copies(&mut self) -> Result<()> {
        // The last first, so that a file is copied after those that it reads, whose names change in it.
        while let Some(load) = (0..self.script.trace.record.loads.len()).rfind(|load| self.needs_copy(*load))
        {
            self.use_copy(load)?;
        }
        for (path, document) in &self.script.trace.files[1..] {
            if let Ok(name) = path.strip_prefix(self.folder()) {
                let bytes = document.for_bash().bytes();
                self.supplies.files.insert(name.to_string_lossy().into_owned(), bytes);
            }
        }
        Ok(())
    }

    fn needs_copy(&self, load: usize) -> bool {
        let load = &self.script.trace.record.loads[load];
        let (path, _) = &self.script.trace.files[load.file];
        let Some(workspace) = &self.script.inputs.workspace else { return false };
        // In a sourced file, `$0` would now be the trial's script.
        let asks_for_script = load.is_sourced && asks_for_started_script(&self.script.trace, load.file);
        !path.starts_with(self.folder()) && (workspace.edited_files.contains_key(path) || asks_for_script)
    }

    fn use_copy(&mut self, index: usize) -> Result<()> {
        let load = self.script.trace.record.loads[index].clone();
        let (original, _) = &self.script.trace.files[load.file];
        let (code, path) = self.script.in_folder(&format!("scripts/{index}/{}", file_name(&load.word)));
        let path = PathBuf::from(path);
        let started_as = if load.is_sourced { self.script.path() } else { original };
        let copy = pinned_copy(&self.script.trace, load.file, started_as)?;

        let mut with_copy = self.script.clone();
        with_copy.inputs.workspace.get_or_insert_default().edited_files.insert(path.clone(), copy);
        let files =
            |script: &Script| script.trace.files.iter().map(|(path, _)| path.clone()).collect::<Vec<_>>();
        let before = files(&self.script);
        let reads_copy = |after: &Script| {
            let is_kept = |(old, new): (&PathBuf, PathBuf)| {
                old.canonicalize().ok() == new.canonicalize().ok() || (old == original && new == path)
            };
            after.trace.files.len() == before.len()
                && after.trace.files[load.file].0 == path
                && before.iter().zip(files(after)).all(is_kept)
        };
        let Some(after) = with_copy.substitute(&load.word, &code, reads_copy) else {
            let place = trail_of(&load.word).last().copied().unwrap_or(self.script.launch.place);
            bail!(
                "{}: a trial needs an edited copy of {}, and cannot be made to read it; name the file more plainly",
                self.script.trace.name(place),
                shown(&load.word)
            )
        };
        self.script = after;
        Ok(())
    }
}

impl Script {
    /// The script without any use of a flag. Unlike a script for training, a trial may edit the files that
    /// it reads, since it gets copies of them.
    pub(crate) fn without_flag(&self, name: &str) -> Result<Self> {
        rewrite::remove_all(self, name).or_else(|cause| {
            let uses = self.flags.count(name);
            (0..uses).try_fold(self.clone(), |script, _| script.without_last_use(name)).ok_or(cause)
        })
    }

    fn without_last_use(&self, name: &str) -> Option<Self> {
        let words = |script: &Self| -> Vec<String> {
            script.launch.arguments.iter().map(|word| shown(word)).collect()
        };
        let arguments = words(self);
        let first = arguments.iter().rposition(|word| flag_name(word) == name)?;
        let values = arguments[first + 1..].iter().take_while(|word| !word.starts_with("--")).count();
        let mut script = self.clone();
        for index in (first..=first + values).rev() {
            let mut expected = words(&script);
            expected.remove(index);
            script =
                script.substitute(&script.launch.arguments[index], "", |after| words(after) == expected)?;
        }
        Some(script)
    }
}
