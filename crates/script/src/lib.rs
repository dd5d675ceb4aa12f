//! Launch scripts: what they pass to the training program, and how to make them pass another layout.
//!
//! Reading never runs a script. A rewrite is read back and compared with the request before it is returned.
//!
//! ```no_run
//! # use profile_agent_script::{ApplyOptions, Script};
//! # use profile_agent_core::job::Layout;
//! let script = Script::read("train.sh".as_ref())?;
//! let layout = Layout { tp: 2, pp: 4, ..script.layout()? };
//! let rewrite = script.apply(&layout, &ApplyOptions::default())?;
//! script.write(&rewrite, "train-tp2-pp4.sh".as_ref())?;
//! # anyhow::Ok(())
//! ```

#![forbid(unsafe_code)]

mod conditions;
mod confine;
mod deepspeed;
mod derived;
mod device_counts;
mod dialect;
mod edits;
mod exports;
mod flags;
mod job;
mod launch;
mod launcher;
mod logs;
mod plan;
mod reach;
mod readable;
mod rehearsal;
mod relocate;
mod report;
mod resize;
mod rewrite;
mod slurm;
mod substitute;
mod training;
mod trial;

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use profile_agent_core::io::write_whole;
use profile_agent_core::job::Layout;
use profile_agent_core::trainers::{Flag, Role, flag};
use profile_agent_shell::{Document, MAIN_FILE, Trace, base_name};

pub use conditions::{Conditions, Difference};
pub use confine::{Action, Change, RunLine, Supplies, is_output_option, is_output_variable};
pub use dialect::Dialect;
use flags::{Flags, Values};
use launch::Launch;
pub use launcher::{MASTER_VARIABLE, NODE_RANK_VARIABLE, RANK_VARIABLES};
pub use logs::{FOLDER_VARIABLE, is_log_option};
use plan::Plan;
pub use plan::{ApplyOptions, fragment, layout_flags, layout_fragment, settled_flags, settled_layout_flags};
pub use profile_agent_shell::Inputs;
pub use reach::{Access, COMMAND_VARIABLE, ENTER};
pub use report::{Report, UnknownValue};
pub use resize::size_flags;
pub use training::{TrainingCommand, UnknownWord, Word};
pub use trial::{Permission, Trial, TrialScript, is_left_out_of_trials};

/// The model's sizes on which a layout's legality hangs.
const DIVIDED_SIZES: [Flag; 3] = [flag::NUM_ATTENTION_HEADS, flag::NUM_QUERY_GROUPS, flag::NUM_EXPERTS];

/// A rewritten script.
#[derive(Clone, Debug)]
pub struct Rewrite {
    pub bytes: Vec<u8>,
    /// For the user: each dropped flag, a checkpoint to convert, each assumption made.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Script {
    trace: Trace,
    launch: Launch,
    flags: Flags,
    inputs: Inputs,
    mode: u32,
}

impl Script {
    /// Reads a script as if it were started without arguments or environment.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_with(path, Inputs::default())
    }

    pub fn read_with(path: &Path, inputs: Inputs) -> Result<Self> {
        let document = Document::read(path)?;
        Self::evaluate(path, document, inputs, path.metadata()?.permissions().mode() & 0o777)
    }

    fn evaluate(path: &Path, document: Document, inputs: Inputs, mode: u32) -> Result<Self> {
        let conventions = launch::conventions(&document);
        let trace = profile_agent_shell::evaluate(path, document, &inputs, &conventions)?;
        let launch = Launch::find(&trace)?;
        Ok(Self { flags: Flags::parse(&launch.arguments, &trace), trace, launch, inputs, mode })
    }

    pub fn path(&self) -> &Path {
        &self.trace.files[MAIN_FILE].0
    }

    /// The training program's file name.
    pub fn program(&self) -> String {
        base_name(&self.launch.program)
    }

    /// The file's permission bits.
    pub fn mode(&self) -> u32 {
        self.mode
    }

    /// The family of the script's trainer, or None for a script that would run under either.
    pub fn dialect(&self) -> Option<Dialect> {
        Dialect::family_of(self.trainers())
    }

    fn known_values(&self) -> Values {
        let mut values = self.flags.values();
        values.retain(|name, _| {
            !name.is_empty() && self.flags.get(name).is_some_and(|flag| flag.unknown().is_none())
        });
        values
    }

    /// The script with another layout; `layout.dp` is ignored. Fails with the rule when the layout is
    /// illegal, and with the line when the result could not be sure.
    pub fn apply(&self, layout: &Layout, options: &ApplyOptions) -> Result<Rewrite> {
        let mut notes = Vec::new();
        let bytes = self.with_layout(layout, options, &mut notes)?.trace.document().bytes();
        notes.extend(self.warnings());
        if let Some((file, _)) = self.trace.files.get(1) {
            notes.push(format!("the new script still reads {}, and must be able to find it", file.display()));
        }
        Ok(Rewrite { bytes, notes })
    }

    fn with_layout(&self, layout: &Layout, options: &ApplyOptions, notes: &mut Vec<String>) -> Result<Self> {
        let own = self.layout()?;
        self.check_rewritable(options)?;
        let plan = Plan::new(self, &own, layout, options)
            .map_err(|rule| anyhow!("{}: {rule}", self.path().display()))?;
        notes.extend(plan.notes);
        if let Some((own, given)) = self.devices().zip(options.devices).filter(|(own, given)| own != given) {
            notes.push(format!(
                "the script starts {own} devices and the layout is for {given}: change its launcher"
            ));
        }
        let mut script = rewrite::rewrite(self, &plan.values, notes)?;
        for (name, value) in plan.variables {
            script = script.exporting(name, value, notes);
        }
        Ok(script)
    }

    fn check_rewritable(&self, options: &ApplyOptions) -> Result<()> {
        let batch = options.global_batch_size.is_none().then_some(flag::GLOBAL_BATCH_SIZE);
        for flag in DIVIDED_SIZES.into_iter().chain(batch) {
            if let Some(unknown) = self.last_use(flag).and_then(|used| self.describe_unknown(used)) {
                bail!(unknown.refusal());
            }
        }
        if let Some(unread) = self.unread_settings() {
            bail!(unread);
        }
        if !self.has_layout_in_flags() {
            bail!(
                "{}: {} does not take its layout from Megatron's flags here, so there is nothing to rewrite",
                self.trace.name(self.launch.place),
                launch::shown(&self.launch.program)
            );
        }
        Ok(())
    }

    fn has_layout_in_flags(&self) -> bool {
        let states_a_size = |(flag, value): (Flag, &str)| {
            let is_of_layout = flag.role() == Role::Layout && flag != flag::GLOBAL_BATCH_SIZE;
            (is_of_layout || flag == flag::NUM_LAYERS) && !value.is_empty()
        };
        self.arguments().flags().any(states_a_size) && self.last_use(flag::YAML_CFG).is_none()
    }

    /// Where the job's sizes are in a YAML file, as for MindSpeed-LLM's FSDP2 trainer: that, and what to do instead.
    pub fn unread_settings(&self) -> Option<String> {
        let is_yaml = |word: &String| [".yaml", ".yml"].iter().any(|end| word.to_lowercase().ends_with(end));
        let file = self.launch.arguments.iter().map(|word| launch::shown(word)).find(is_yaml)?;
        (!self.has_layout_in_flags()).then(|| {
            format!(
                "{}: {} takes its settings from {file}. YAML is neither read nor rewritten, so there is nothing to \
                 rewrite or to price here. Use `rehearse --script` or `run`, then `next` on their output, and set what \
                 it proposes in that file",
                self.trace.name(self.launch.place),
                launch::shown(&self.launch.program)
            )
        })
    }

    /// Writes a rewrite with this script's mode, but never over the script or a file that it reads.
    pub fn write(&self, rewrite: &Rewrite, path: &Path) -> Result<()> {
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        if identity(path).is_some()
            && self.trace.files.iter().any(|(input, _)| identity(input) == identity(path))
        {
            bail!("{} is an input, and is never overwritten: choose another name", path.display());
        }
        Ok(write_whole(path, &rewrite.bytes, self.mode)?)
    }
}
