//! The flags that state one layout.

use anyhow::{Result, ensure};
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use profile_agent_core::job::{Dimension, Layout, Recompute, Switches};

use crate::plan::{SwitchOptions, dimension_option};

#[derive(Args)]
pub struct LayoutFlags {
    #[command(flatten)]
    dimensions: DimensionValues,
    /// Recompute only this many layers of each chunk.
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    recompute_layers: Option<u32>,
    /// Layers on each stage, as in 7,9,9,7 [default: as even as possible].
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    num_layer_list: Vec<u32>,
    #[command(flatten)]
    switches: SwitchOptions,
}

impl LayoutFlags {
    /// [`Self::stated`]; or where only switches were given, the job's `own` layout with those.
    pub fn over(&self, own: impl FnOnce() -> Result<Layout>) -> Result<Option<Layout>> {
        let switches = self.switches()?;
        match self.stated()? {
            None if !switches.is_empty() => Ok(Some(Layout { switches, ..own()? })),
            stated => Ok(stated),
        }
    }

    fn switches(&self) -> Result<Switches> {
        Ok(self.switches.switches()?)
    }

    /// The layout, in which a flag that was left out means off, or 1. `None` when no size was given.
    fn stated(&self) -> Result<Option<Layout>> {
        let values = &self.dimensions.0;
        if values.is_empty() && self.recompute_layers.is_none() && self.num_layer_list.is_empty() {
            return Ok(None);
        }
        let recomputes_layers =
            values.contains(&(Dimension::Recompute, 1)) || self.recompute_layers.is_some();
        ensure!(
            !(recomputes_layers && values.contains(&(Dimension::SelectiveRecompute, 1))),
            "full and selective recompute exclude each other"
        );
        let mut layout = Layout {
            num_layer_list: self.num_layer_list.clone(),
            switches: self.switches()?,
            ..Layout::default()
        };
        for (dimension, value) in values {
            layout.set(*dimension, *value);
        }
        if let Some(count) = self.recompute_layers {
            layout.recompute = Recompute::Layers(count);
        }
        Ok(Some(layout))
    }
}

/// The dimensions that were given. The data-parallel size follows from the others, so it has no flag.
struct DimensionValues(Vec<(Dimension, u32)>);

fn settable() -> impl Iterator<Item = Dimension> {
    Dimension::ALL.iter().copied().filter(|dimension| *dimension != Dimension::Dp)
}

fn option(dimension: Dimension) -> Arg {
    let about = dimension.about();
    let range = if about.is_toggle { 0..=1 } else { 1..=i64::from(u32::MAX) };
    dimension_option(dimension).help(about.help).value_parser(value_parser!(u32).range(range))
}

impl Args for DimensionValues {
    fn augment_args(command: Command) -> Command {
        command.args(settable().map(option))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for DimensionValues {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given =
            settable().filter_map(|dimension| Some((dimension, *matches.get_one(dimension.about().key)?)));
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
