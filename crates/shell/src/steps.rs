//! Filling the [`crate::Record`].

use std::path::Path;

use anyhow::Result;

use crate::document::Document;
use crate::record::{Code, Step};
use crate::shell::Shell;
use crate::status::Status;
use crate::text::Text;

impl Shell<'_> {
    pub(crate) fn is_recording(&self) -> bool {
        self.inputs.workspace.is_some()
    }

    /// Runs the command at [`Shell::site`], and records that it ran.
    pub(crate) fn recorded(
        &mut self,
        words: &[Text],
        is_function: bool,
        run: impl FnOnce(&mut Self) -> Result<Status>,
    ) -> Result<Status> {
        if !self.is_recording() {
            return run(self);
        }
        let index = self.trace.record.steps.len();
        let first_invocation = self.trace.invocations.len();
        let codes = self.trace.record.codes.len();
        self.trace.record.steps.push(Step {
            site: self.site.clone(),
            words: words.to_vec(),
            folder: self.state.folder.clone(),
            invocations: first_invocation..first_invocation,
            is_function,
            is_followed: false,
        });
        let status = run(self)?;
        let is_followed = self.trace.record.codes.len() > codes;
        let step = &mut self.trace.record.steps[index];
        step.invocations.end = self.trace.invocations.len();
        step.is_followed = is_followed;
        Ok(status)
    }

    pub(crate) fn record_code(&mut self, code: &Text) {
        if self.is_recording() {
            self.trace.record.codes.push(Code { text: code.clone(), opener: self.site.clone() });
        }
    }

    /// Runs a file or a string of code. A `$(...)` needs no record, since it stands in such code.
    pub(crate) fn run_new_code(&mut self, code: Text) -> Result<Status> {
        self.record_code(&code);
        self.run_code(code)
    }

    pub(crate) fn edited_file(&self, path: &Path) -> Option<&Document> {
        self.inputs.workspace.as_ref()?.edited_files.get(path)
    }
}
