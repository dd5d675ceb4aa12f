//! How a job is spread over its devices.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

use super::{Dimension, Recompute, Switches, zero_or_one};

/// One parallel layout. Captures store it as JSON, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Layout {
    pub tp: u32,
    #[serde(with = "zero_or_one")]
    pub sp: bool,
    pub ep: u32,
    /// The tensor-parallel size of the experts. `None` leaves it to the job's flags, and those to `tp`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etp: Option<u32>,
    pub cp: u32,
    pub pp: u32,
    /// Model chunks on each pipeline stage; 1 without virtual stages.
    pub vpp: u32,
    pub dp: u32,
    pub mbs: u32,
    #[serde(with = "zero_or_one")]
    pub dist_opt: bool,
    #[serde(flatten)]
    pub recompute: Recompute,
    /// Layers on each pipeline stage; empty means as even as possible.
    pub num_layer_list: Vec<u32>,
    /// The changes to the job's flags that go with these sizes. Only `settle` makes them.
    #[serde(skip_serializing_if = "Switches::is_empty")]
    pub switches: Switches,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            tp: 1,
            sp: false,
            ep: 1,
            etp: None,
            cp: 1,
            pp: 1,
            vpp: 1,
            dp: 1,
            mbs: 1,
            dist_opt: false,
            recompute: Recompute::Off,
            num_layer_list: Vec::new(),
            switches: Switches::default(),
        }
    }
}

// Layouts are compared by their values, so that an `etp` that is stated to be `tp` makes no difference.
impl PartialEq for Layout {
    fn eq(&self, other: &Self) -> bool {
        self.values() == other.values()
    }
}

impl Eq for Layout {}

impl PartialOrd for Layout {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Layout {
    fn cmp(&self, other: &Self) -> Ordering {
        self.values().cmp(&other.values())
    }
}

impl Hash for Layout {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.values().hash(state);
    }
}

impl Layout {
    fn values(&self) -> ([u32; 10], Recompute, &[u32], &Switches) {
        let &Self { tp, sp, ep, etp, cp, pp, vpp, dp, mbs, dist_opt, recompute, .. } = self;
        let numbers = [tp, sp.into(), ep, cp, pp, vpp, dp, mbs, dist_opt.into(), etp.unwrap_or(tp)];
        (numbers, recompute, &self.num_layer_list, &self.switches)
    }

    /// The sizes alone, as a capture of this layout shows them.
    pub fn without_switches(self) -> Self {
        Self { switches: Switches::default(), ..self }
    }

    pub fn get(&self, dimension: Dimension) -> u32 {
        match dimension {
            Dimension::Tp => self.tp,
            Dimension::Sp => self.sp.into(),
            Dimension::Cp => self.cp,
            Dimension::Ep => self.ep,
            Dimension::Etp => self.etp.unwrap_or(self.tp),
            Dimension::Pp => self.pp,
            Dimension::Vpp => self.vpp,
            Dimension::Dp => self.dp,
            Dimension::Mbs => self.mbs,
            Dimension::DistOpt => self.dist_opt.into(),
            Dimension::Recompute => self.recompute.is_whole().into(),
            Dimension::SelectiveRecompute => self.recompute.is_selective().into(),
        }
    }

    /// Switching one kind of recompute on switches the other off.
    pub fn set(&mut self, dimension: Dimension, value: u32) {
        let is_on = value > 0;
        match dimension {
            Dimension::Tp => self.tp = value,
            Dimension::Sp => self.sp = is_on,
            Dimension::Cp => self.cp = value,
            Dimension::Ep => self.ep = value,
            Dimension::Etp => self.etp = Some(value),
            Dimension::Pp => self.pp = value,
            Dimension::Vpp => self.vpp = value,
            Dimension::Dp => self.dp = value,
            Dimension::Mbs => self.mbs = value,
            Dimension::DistOpt => self.dist_opt = is_on,
            Dimension::Recompute | Dimension::SelectiveRecompute if self.uses(dimension) == is_on => {}
            Dimension::Recompute if is_on => self.recompute = Recompute::Full,
            Dimension::SelectiveRecompute if is_on => self.recompute = Recompute::Selective,
            Dimension::Recompute | Dimension::SelectiveRecompute => self.recompute = Recompute::Off,
        }
    }

    /// Whether a dimension is on, or above 1. The experts' tensor-parallel size counts wherever it is stated.
    pub fn uses(&self, dimension: Dimension) -> bool {
        match dimension {
            Dimension::Etp => self.etp.is_some(),
            _ => self.get(dimension) > Self::default().get(dimension),
        }
    }

    /// The micro-batch size of a captured layout. A capture stores 0 where the job did not show it.
    pub fn known_mbs(&self) -> Option<u32> {
        (self.mbs > 0).then_some(self.mbs)
    }

    /// Whether two layouts divide the job among the devices alike, whatever they do to save memory.
    pub fn divides_like(&self, other: &Self) -> bool {
        let mut dimensions = Dimension::ALL.iter().filter(|dimension| dimension.divides_the_job());
        dimensions.all(|&dimension| self.get(dimension) == other.get(dimension))
    }

    pub fn has_uneven_stages(&self) -> bool {
        self.num_layer_list.windows(2).any(|pair| pair[0] != pair[1])
    }

    /// As the flags of `simulate` and `script apply`.
    pub fn flags(&self) -> String {
        let mut words = vec![format!("--tp {} --pp {}", self.tp, self.pp)];
        for dimension in Dimension::sizes().chain(Dimension::toggles()) {
            if self.uses(dimension) && ![Dimension::Tp, Dimension::Pp, Dimension::Dp].contains(&dimension) {
                words.push(format!("--{} {}", dimension.about().option, self.get(dimension)));
            }
        }
        if let Some(count) = self.recompute.count() {
            words.push(format!("--recompute-layers {count}"));
        }
        if self.has_uneven_stages() {
            let list: Vec<_> = self.num_layer_list.iter().map(u32::to_string).collect();
            words.push(format!("--num-layer-list {}", list.join(",")));
        }
        words.extend(self.switches.options());
        words.join(" ")
    }

    /// The techniques that this layout uses and none of `others` does.
    pub fn techniques_beyond(&self, others: &[Self]) -> Vec<Cow<'static, str>> {
        let mut techniques = Vec::new();
        for &dimension in Dimension::ALL {
            if self.uses(dimension) && !others.iter().any(|other| other.uses(dimension)) {
                techniques.extend(dimension.about().technique.map(Cow::from));
            }
        }
        if self.has_uneven_stages() && !others.iter().any(Self::has_uneven_stages) {
            techniques.push("uneven stages".into());
        }
        let is_new =
            |word: &&Cow<'static, str>| !others.iter().any(|other| other.switches.add.contains(word));
        techniques.extend(self.switches.add.iter().filter(is_new).cloned());
        techniques
    }
}
