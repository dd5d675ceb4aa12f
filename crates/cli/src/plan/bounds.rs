//! The flags that pin or bound the dimensions of a layout.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Args, Command, FromArgMatches, value_parser};
use profile_agent_core::job::Dimension;
use profile_agent_planner::search::{Allowed, Space};

use super::SwitchOptions;

const EVEN_STAGES: &str = "even-stages";
const EXHAUSTIVE: &str = "exhaustive";
const SWITCHES: &str = "switches";

#[derive(Clone, Debug, Default)]
pub struct Bounds(Space);

impl Bounds {
    pub fn space(self) -> Space {
        self.0
    }
}

/// A dimension's option, whether it takes a value or a bound. Its id is the dimension's key.
pub fn dimension_option(dimension: Dimension) -> Arg {
    let about = dimension.about();
    let option = Arg::new(about.key).long(about.option).value_name(if about.is_toggle { "0|1" } else { "N" });
    if dimension == Dimension::Mbs { option.visible_alias(about.key) } else { option }
}

fn bound(dimension: Dimension) -> Arg {
    let about = dimension.about();
    let usual = about.usual_values.map(|values| format!(" [default: {values}]")).unwrap_or_default();
    dimension_option(dimension).help(format!("{}{usual}", about.help)).value_parser(value_parser!(Allowed))
}

impl Args for Bounds {
    fn augment_args(command: Command) -> Command {
        let even_stages = Arg::new(EVEN_STAGES)
            .long(EVEN_STAGES)
            .action(ArgAction::SetTrue)
            .help("Give every stage as many layers");
        let exhaustive = Arg::new(EXHAUSTIVE)
            .long(EXHAUSTIVE)
            .action(ArgAction::SetTrue)
            .help("Try every layout even of a large search, which may take a minute");
        let ids = Dimension::ALL.iter().map(|dimension| dimension.about().key);
        let switches = Arg::new(SWITCHES)
            .long(SWITCHES)
            .value_name("WHICH")
            .value_parser(["none", "all"])
            .ignore_case(true)
            .help("With all, search the trainer's switches and --etp too [default: none, the script's own]");
        SwitchOptions::augment_args(command.next_help_heading("Switches").arg(switches))
            .next_help_heading("Bounds, each as 2, 1,2,4, 2-8 or 4-")
            .args(Dimension::ALL.iter().copied().map(bound))
            .arg(even_stages)
            .arg(exhaustive)
            .group(ArgGroup::new("Bounds").multiple(true).args(ids).args([
                EVEN_STAGES,
                EXHAUSTIVE,
                SWITCHES,
                "add_flag",
                "drop_flag",
            ]))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Bounds {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut space = Space::default();
        space.even_stages = matches.get_flag(EVEN_STAGES);
        space.is_exhaustive = matches.get_flag(EXHAUSTIVE);
        space.searches_switches =
            matches.get_one::<String>(SWITCHES).is_some_and(|which| which.eq_ignore_ascii_case("all"));
        space.switches = SwitchOptions::from_arg_matches(matches)?
            .switches()
            .map_err(|cause| clap::Error::raw(ErrorKind::ValueValidation, cause))?;
        for &dimension in Dimension::ALL {
            if let Some(allowed) = matches.get_one::<Allowed>(dimension.about().key) {
                space = space.with(dimension, allowed.clone());
            }
        }
        Ok(Self(space))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
