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
mod dependents;
mod device_counts;
mod edits;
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
mod settings;
mod slurm;
mod stages;
mod substitute;
mod training;
mod trial;

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use profile_agent_core::io::write_whole;
use profile_agent_core::job::Layout;
use profile_agent_shell::{Document, MAIN_FILE, Trace, base_name};

pub use conditions::{Conditions, Difference};
pub use confine::{Action, Change, RunLine, Supplies, is_output_option, is_output_variable};
use flags::{Flags, Values};
use launch::Launch;
pub use launcher::{MASTER_VARIABLE, NODE_RANK_VARIABLE, RANK_VARIABLES};
pub use logs::{FOLDER_VARIABLE, is_log_option};
use plan::{Plan, Present};
pub use profile_agent_shell::Inputs;
pub use reach::{Access, COMMAND_VARIABLE, ENTER};
pub use report::{Report, UnknownValue};
pub use resize::size_flags;
pub use settings::Dialect;
use settings::GBS;
use stages::Stages;
pub use training::{TrainingCommand, UnknownWord, Word};
pub use trial::{Permission, Trial, TrialScript, is_left_out_of_trials};

#[derive(Clone, Debug, Default)]
pub struct ApplyOptions {
    /// None keeps the script's.
    pub global_batch_size: Option<u32>,
    /// The devices to check the layout against. None takes the launcher's, which are never rewritten.
    pub devices: Option<u32>,
    /// None takes the script's, else MindSpeed.
    pub dialect: Option<Dialect>,
    /// Also do as Tinker's scripts do: set `--overlap-grad-reduce`, list the layers of equal stages, and
    /// drop `--overlap-param-gather` and unused context-parallel flags.
    pub like_tinker: bool,
}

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

    pub fn dialect(&self) -> Option<Dialect> {
        Dialect::of(&self.flags.values(), &self.text())
    }

    fn require_known<'n>(&self, names: impl IntoIterator<Item = &'n &'static str>) -> Result<()> {
        match names.into_iter().find_map(|name| self.describe_unknown(self.flags.get(name)?)) {
            Some(unknown) => bail!(unknown.refusal()),
            None => Ok(()),
        }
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
        let (values, stages) = (self.flags.values(), self.stages()?);
        self.require_known(
            settings::DIVIDED_SIZES.iter().chain(options.global_batch_size.is_none().then_some(&GBS)),
        )?;
        let is_megatron = settings::COUNTS.iter().any(|name| values.contains_key(*name));
        if !is_megatron || values.contains_key("--yaml-cfg") {
            bail!(
                "{}: {} does not take its layout from Megatron's flags here, so there is nothing to rewrite",
                self.trace.name(self.launch.place),
                launch::shown(&self.launch.program)
            );
        }
        let present = Present {
            values: &values,
            stages: &stages,
            layout: self.layout()?,
            devices: options.devices.or(self.devices()),
            dialect: self.dialect(),
        };
        let plan = Plan::new(&present, layout, options)
            .map_err(|rule| anyhow!("{}: {rule}", self.path().display()))?;
        notes.extend(plan.notes);
        if let Some((own, given)) = self.devices().zip(options.devices).filter(|(own, given)| own != given) {
            notes.push(format!(
                "the script starts {own} devices and the layout is for {given}: change its launcher"
            ));
        }
        rewrite::rewrite(self, &plan.values, notes)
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

/// A layout's flags where there is no script to rewrite, each with its value: `--micro-batch-size 2`.
/// `layers` may be left out when the layout lists them.
pub fn layout_flags(layout: &Layout, layers: Option<u32>, options: &ApplyOptions) -> Result<Vec<String>> {
    let layers = layers.or((!layout.num_layer_list.is_empty()).then(|| layout.num_layer_list.iter().sum()));
    let stages = Stages { layers, pp: 1, vpp: 1, list: Vec::new(), noop: Default::default() };
    let flags = Plan::bare(&stages, layout, options)?;
    let spell = |(name, value): (String, String)| match value.as_str() {
        "" => name,
        _ if value.contains('|') => format!("{name} '{value}'"),
        _ => format!("{name} {value}"),
    };
    Ok(flags.into_iter().map(spell).collect())
}

/// [`layout_flags`] as a shell fragment that sets `LAYOUT_ARGS`, for a script to source.
pub fn layout_fragment(layout: &Layout, layers: Option<u32>, options: &ApplyOptions) -> Result<String> {
    let lines: String =
        layout_flags(layout, layers, options)?.iter().map(|flag| format!("    {flag} \\\n")).collect();
    // Quotes inside a variable would reach the program as text.
    Ok(format!("LAYOUT_ARGS=\"\n{}\"\n", lines.replace('\'', "")))
}
