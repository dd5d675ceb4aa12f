//! What the planner tells its user beside an answer: what it assumed, and what it passed over.

use std::fmt::{self, Display};

use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::Layout;
use profile_agent_core::trainers::{Change, Flag, Pin, Role, Trainer};
use profile_agent_core::units::MIB;
use serde::{Serialize, Serializer};

use crate::device::{AssumedLinks, Hardware};

/// It is a sentence in JSON and on the terminal. Code tells notes apart by their variants alone.
#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    /// A file was passed over or read in part.
    Reading(String),
    SizeDiffers {
        name: &'static str,
        in_script: String,
        in_profile: String,
    },
    VocabularyAssumed(u32),
    SeqLengthAssumed(u32),
    /// In devices.
    OtherCluster {
        scripted: u32,
        planned: u32,
    },
    /// The job is made from a model's configuration, for this trainer.
    FromConfiguration {
        trainer: Trainer,
    },
    DeviceAssumed(Hardware),
    /// The captures' chip, where no named device has it.
    ChipUnknown(String),
    LinksAssumed(AssumedLinks),
    /// The times were measured on one named device, and the plan is for another.
    TimesScaled {
        measured_on: String,
        planned_for: String,
    },
    MeasuredOnCpu {
        named: String,
    },
    OperatorsUsed {
        database: String,
        device: Option<String>,
        measured: usize,
    },
    OperatorsUnused {
        database: String,
    },
    UnmodelledFlags(Vec<String>),
    UnrecognisedFlags(Vec<String>),
    /// The model has parts with no formula, and nothing has measured its blocks.
    UnfamiliarArchitecture(Vec<&'static str>),
    /// Samples are not padded, and nothing tells how long they are.
    SampleLengthAssumed(u32),
    SampleLengthUnused,
    /// The captures are of a job under FSDP, and Megatron's layouts are priced.
    FsdpUnpriced,
    NothingMeasured,
    OnlyRehearsed,
    /// What came of rehearsing candidates, where that is not in their figures.
    Rehearsing(String),
    /// A layout was rehearsed and run. The figures are the allocator's peaks, and what is needed beyond the first.
    RehearsalChecked {
        layout: Layout,
        rehearsed_bytes: f64,
        measured_bytes: f64,
        assumed_margin_bytes: f64,
        measured_margin_bytes: Option<f64>,
    },
    NoLinksForPipelines,
    OwnLayoutUnpriced {
        cause: String,
    },
    OwnLayoutOverLimit {
        needed_bytes: f64,
        limit_bytes: f64,
    },
    /// A flag with no price stays, and these dimensions keep their values for it.
    Pinned {
        flag: Flag,
        pins: Vec<Pin>,
    },
    /// The best layout has another value than the pin's.
    Unpinned(Pin),
    /// No layout that was searched can keep one of the job's switches.
    SwitchLost(Flag),
    WouldFit(Layout),
    WouldBeFaster {
        layout: Layout,
        speed: f64,
    },
    /// Of the layout that is recommended.
    Effect(Change),
    /// A job that states its model is treated as a plain loop, since its layouts cannot be searched.
    LayoutsUnsearched {
        cause: String,
    },
}

impl Display for Note {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::FsdpUnpriced => out.write_str(
                "the job runs under FSDP, which these formulas do not price: they are Megatron's, with whole weights \
                 on each data-parallel rank. `next` plans the job under FSDP",
            ),
            Self::Reading(text) | Self::Rehearsing(text) => out.write_str(text),
            Self::RehearsalChecked { layout, rehearsed_bytes, measured_bytes, assumed_margin_bytes, measured_margin_bytes } => {
                write!(
                    out,
                    "the rehearsal of {} reserved {:.0} MiB and the real run {:.0} MiB, so it was off by {:+.1}%",
                    layout.flags(),
                    rehearsed_bytes / MIB,
                    measured_bytes / MIB,
                    100.0 * (rehearsed_bytes / measured_bytes - 1.0)
                )?;
                measured_margin_bytes.map_or(Ok(()), |measured| write!(
                    out,
                    "; rehearsals now allow the measured {:.0} MiB beyond that, in place of the assumed {:.0} MiB",
                    measured / MIB,
                    assumed_margin_bytes / MIB
                ))
            }
            Self::SizeDiffers { name, in_script, in_profile } => {
                write!(out, "{name} is {in_script} in the script and {in_profile} in the profile")
            }
            Self::VocabularyAssumed(size) => write!(
                out,
                "the script leaves the vocabulary to its tokenizer, so it is taken as {size} until --vocab-size, --model or a run shows it"
            ),
            Self::OtherCluster { scripted, planned } => write!(
                out,
                "the script starts {scripted} devices, and every layout here is for {planned}, its own too; \
                 change its launcher to match"
            ),
            Self::SeqLengthAssumed(length) => {
                write!(out, "the sequence length is taken as {length}; --seq-length sets it")
            }
            Self::FromConfiguration { trainer } => write!(
                out,
                "with no script, the plan is for training all weights in {trainer}, in bf16 and with its usual fused \
                 kernels and overlaps"
            ),
            Self::DeviceAssumed(hardware) => {
                let device = match hardware {
                    Hardware::Known(device) => format!("{}, as the script's devices on a node suggest", device.name),
                    Hardware::Typical(DeviceKind::Npu) => "a typical NPU of the Ascend 910B class".to_owned(),
                    Hardware::Typical(DeviceKind::Gpu) => "a typical GPU of the A100 class".to_owned(),
                    Hardware::Typical(DeviceKind::Cpu) => "one core of a typical CPU".to_owned(),
                };
                write!(out, "the rates are those of {device}; --device names yours, and sets its memory limit")
            }
            Self::ChipUnknown(chip) => write!(
                out,
                "the captures' {chip} is none of the named devices, so its links are taken to be typical ones; \
                 --device names or describes it"
            ),
            Self::LinksAssumed(links) => write!(out, "{links}; a file for --device describes yours"),
            Self::TimesScaled { measured_on, planned_for } => write!(
                out,
                "the captures ran on {measured_on}, so their times are scaled to the rates of {planned_for}"
            ),
            Self::MeasuredOnCpu { named } => {
                write!(out, "the captures ran on a CPU, so the times are a CPU's, and {named} only sets the memory limit")
            }
            Self::OperatorsUsed { database, device, measured } => write!(
                out,
                "{measured} operators of this model were measured on {}, and the others are estimated from {database}",
                device.as_deref().unwrap_or("an unnamed device")
            ),
            Self::OperatorsUnused { database } => {
                write!(out, "{database} has no matrix products of this job's device, so it is not used")
            }
            Self::UnmodelledFlags(flags) => {
                write!(out, "these flags affect cost and are not modelled: {}", flags.join(", "))
            }
            Self::UnrecognisedFlags(names) => {
                write!(out, "these flags are not in the table of flags, so nothing is known of their cost: {}", names.join(", "))
            }
            Self::UnfamiliarArchitecture(parts) => write!(
                out,
                "this model has {}, which no formula follows. It is priced as if it had plain layers, so its memory may be \
                 off by a third and its time by more. `profile-agent rehearse` gives its exact memory without a device",
                parts.join(", ")
            ),
            Self::SampleLengthAssumed(tokens) => write!(
                out,
                "the job does not pad its samples, and all are taken to have {tokens} tokens, which is the most; \
                 --sample-length gives the length of your longest"
            ),
            Self::SampleLengthUnused => {
                out.write_str("--sample-length changes nothing, since the job pads its samples to the sequence length")
            }
            Self::NothingMeasured => out.write_str(
                "nothing is measured, so this is a first answer from the model's sizes and the device's rates; \
                 capture one run with `profile-agent run` to calibrate it",
            ),
            Self::OnlyRehearsed => out.write_str(
                "the memory rests on a rehearsal, but no time is measured; \
                 capture one run with `profile-agent run` to calibrate the times",
            ),
            Self::NoLinksForPipelines => out.write_str(
                "the profile has no p2p_intra_node.csv or p2p_inter_node.csv, so only pp 1 can be priced",
            ),
            Self::OwnLayoutUnpriced { cause } => write!(out, "the script's own layout is not priced: {cause}"),
            Self::OwnLayoutOverLimit { needed_bytes, limit_bytes } => write!(
                out,
                "the script's own layout is predicted to need {:.0} MiB, over the limit of {:.0} MiB; if it does \
                 run, check --device, or give a capture or a rehearsal of it",
                needed_bytes / MIB,
                limit_bytes / MIB
            ),
            Self::Pinned { flag, pins } if pins.is_empty() => {
                write!(out, "{flag} has no price, so only the layouts that can keep it are searched")
            }
            Self::Pinned { flag, pins } => {
                let pin = |pin: &Pin| format!("{} {}", pin.dimension.about().key, pin.value);
                let values: Vec<String> = pins.iter().map(pin).collect();
                write!(
                    out,
                    "{flag} has no price, so the search keeps it and pins {}; a bound such as --{} 1- lifts a pin",
                    values.join(" and "),
                    pins[0].dimension.about().option
                )
            }
            Self::Unpinned(Pin { flag, dimension, value }) => write!(
                out,
                "{flag} has no price, so a gain from leaving {} {value} may not be real",
                dimension.about().key
            ),
            Self::SwitchLost(flag) if flag.role() == Role::Unpriced => write!(
                out,
                "no layout within these bounds can keep {flag}, and as it has no price, a gain over the script may not be real"
            ),
            Self::SwitchLost(flag) => write!(out, "no layout within these bounds can keep {flag}"),
            Self::WouldFit(layout) if layout.switches.is_empty() => {
                write!(out, "beyond the pins, this layout would fit: {}", layout.flags())
            }
            Self::WouldFit(layout) => write!(
                out,
                "{}, this layout would fit: {}; --switches all searches the switches",
                layout.switches,
                layout.flags()
            ),
            Self::WouldBeFaster { layout, speed } => write!(
                out,
                "{}, this layout is predicted to be {speed:.2} times as fast: {}; --switches all searches the switches",
                layout.switches,
                layout.flags()
            ),
            Self::Effect(change) => write!(out, "with the best layout: {change}"),
            Self::LayoutsUnsearched { cause } => {
                write!(out, "only the micro-batch size and recompute vary, since {cause}")
            }
        }
    }
}

impl Serialize for Note {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
