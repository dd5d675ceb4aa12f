//! The dimensions of a layout. Options, bounds, tables and descriptions all take theirs from this list.

/// One number of a layout that a user may set or bound. A switch is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Dimension {
    Tp,
    Sp,
    Cp,
    Ep,
    Etp,
    Pp,
    Vpp,
    Dp,
    Mbs,
    DistOpt,
    Recompute,
    SelectiveRecompute,
}

/// How a dimension is named and explained.
pub struct About {
    /// Its key in JSON.
    pub key: &'static str,
    /// Its option on the command line, without the dashes.
    pub option: &'static str,
    pub is_toggle: bool,
    /// What a layout is said to use when the dimension is on, or above 1.
    pub technique: Option<&'static str>,
    pub help: &'static str,
    /// The values that a search tries when the user gives none, where those are not all.
    pub usual_values: Option<&'static str>,
}

impl About {
    const fn size(key: &'static str, technique: &'static str, help: &'static str) -> Self {
        Self { key, option: key, is_toggle: false, technique: Some(technique), help, usual_values: None }
    }

    const fn switch(
        key: &'static str,
        option: &'static str,
        technique: &'static str,
        help: &'static str,
    ) -> Self {
        Self { option, is_toggle: true, ..Self::size(key, technique, help) }
    }
}

impl Dimension {
    pub const ALL: &[Self] = &[
        Self::Tp,
        Self::Sp,
        Self::Cp,
        Self::Ep,
        Self::Etp,
        Self::Pp,
        Self::Vpp,
        Self::Dp,
        Self::Mbs,
        Self::DistOpt,
        Self::Recompute,
        Self::SelectiveRecompute,
    ];

    pub const fn about(self) -> About {
        match self {
            Self::Tp => About {
                usual_values: Some("up to a node, and more if nothing fits"),
                ..About::size("tp", "tensor parallelism", "Tensor-parallel size")
            },
            Self::Sp => About::switch("sp", "sp", "sequence parallelism", "Sequence parallelism"),
            Self::Cp => About {
                usual_values: Some("those that leave a device 1024 tokens or more"),
                ..About::size("cp", "context parallelism", "Context-parallel size")
            },
            Self::Ep => About::size("ep", "expert parallelism", "Expert-parallel size"),
            Self::Etp => About {
                usual_values: Some("the script's"),
                ..About::size("etp", "expert tensor parallelism", "Tensor-parallel size of the experts")
            },
            Self::Pp => About::size("pp", "a pipeline", "Pipeline stages"),
            Self::Vpp => About::size("vpp", "virtual stages", "Virtual stages on each pipeline stage"),
            Self::Dp => About { technique: None, ..About::size("dp", "", "Data-parallel size") },
            Self::Mbs => About {
                option: "micro-batch-size",
                technique: None,
                usual_values: Some("up to 64"),
                ..About::size("mbs", "", "Sequences in a micro-batch")
            },
            Self::DistOpt => About::switch(
                "dist_opt",
                "dist-opt",
                "the distributed optimizer",
                "The distributed optimizer",
            ),
            Self::Recompute => {
                About::switch("recompute", "recompute", "recompute", "Recompute of whole layers")
            }
            Self::SelectiveRecompute => About::switch(
                "selective_recompute",
                "selective-recompute",
                "selective recompute",
                "Recompute of the attention core alone",
            ),
        }
    }

    /// The dimension with this key or option, written with `-` or `_`.
    pub fn named(name: &str) -> Option<Self> {
        let spelt_with =
            |joint: char| name.chars().map(move |c| if matches!(c, '-' | '_') { joint } else { c });
        let is_named =
            |about: About| about.key.chars().eq(spelt_with('_')) || about.option.chars().eq(spelt_with('-'));
        Self::ALL.iter().copied().find(|dimension| is_named(dimension.about()))
    }

    /// The dimensions that count devices, stages or sequences.
    pub fn sizes() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|dimension| !dimension.about().is_toggle)
    }

    pub fn toggles() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|dimension| dimension.about().is_toggle)
    }

    /// Whether a dimension that is left out keeps the job's own value. The others are then off, or 1.
    pub fn is_kept_from_the_job(self) -> bool {
        self == Self::Etp
    }

    /// Whether the dimension says how the job is divided among its devices. Those that do not only
    /// trade time for memory.
    pub fn divides_the_job(self) -> bool {
        !matches!(self, Self::Mbs | Self::DistOpt | Self::Recompute | Self::SelectiveRecompute)
    }
}
