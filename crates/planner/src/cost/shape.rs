//! The part of a layout that sets the tensor shapes inside a block.

use std::fmt::{self, Display};

use profile_agent_core::job::{Dimension, Layout};

/// A layout's values in the dimensions that shape a block, in the order of [`Dimension::ALL`]. It holds 0
/// in the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockShape([u32; Dimension::ALL.len()]);

impl BlockShape {
    /// The dimensions that shape a block.
    pub fn dimensions() -> impl Iterator<Item = Dimension> {
        Dimension::ALL.iter().copied().filter(|dimension| Self::has(*dimension))
    }

    /// Blocks are measured at each value of these. The formulas carry a measured block to any value of the rest.
    pub fn has(dimension: Dimension) -> bool {
        use Dimension::{Cp, Ep, Mbs, Sp, Tp};
        matches!(dimension, Tp | Sp | Cp | Ep | Mbs)
    }

    pub fn of(layout: &Layout) -> Self {
        let mut values = [0; Dimension::ALL.len()];
        for dimension in Self::dimensions() {
            values[dimension as usize] = layout.get(dimension);
        }
        Self(values)
    }

    /// The plainest layout with these shapes.
    pub fn layout(self) -> Layout {
        let mut layout = Layout::default();
        for dimension in Self::dimensions() {
            layout.set(dimension, self.get(dimension));
        }
        layout
    }

    pub fn get(self, dimension: Dimension) -> u32 {
        self.0[dimension as usize]
    }

    pub fn with(mut self, dimension: Dimension, value: u32) -> Self {
        self.0[dimension as usize] = value;
        self
    }

    pub fn tp(self) -> u32 {
        self.get(Dimension::Tp)
    }

    pub fn sp(self) -> bool {
        self.get(Dimension::Sp) > 0
    }

    pub fn cp(self) -> u32 {
        self.get(Dimension::Cp)
    }

    pub fn ep(self) -> u32 {
        self.get(Dimension::Ep)
    }

    pub fn mbs(self) -> u32 {
        self.get(Dimension::Mbs)
    }
}

/// As `tp 2 sp 1 ep 1 mbs 4`. Tinker's four dimensions are always named, and the others where they are used.
impl Display for BlockShape {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let layout = self.layout();
        let mut words = Vec::new();
        for dimension in Self::dimensions() {
            let is_tinkers =
                matches!(dimension, Dimension::Tp | Dimension::Sp | Dimension::Ep | Dimension::Mbs);
            if is_tinkers || layout.uses(dimension) {
                words.push(format!("{} {}", dimension.about().key, self.get(dimension)));
            }
        }
        out.write_str(&words.join(" "))
    }
}
