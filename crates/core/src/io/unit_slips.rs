//! One figure that was written in another unit than the rest.

/// Units differ by a factor of 1,000 or more. Among published runs of one model, the slowest layout is
/// about 150 times slower than the median, and has to be accepted.
const LARGEST_RATIO: f64 = 300.0;

/// A figure that is too far from the others to be in their unit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnitSlip<T> {
    pub odd: T,
    /// The item with the median figure.
    pub typical: T,
    /// The odd figure over the typical one.
    pub ratio: f64,
}

/// Looks among figures that should be of one magnitude. A zero is the same in every unit, and is passed over.
pub fn find_unit_slip<T: Copy>(figures: impl IntoIterator<Item = (T, f64)>) -> Option<UnitSlip<T>> {
    let mut figures: Vec<(T, f64)> = figures.into_iter().filter(|(_, figure)| *figure > 0.0).collect();
    figures.sort_by(|a, b| a.1.total_cmp(&b.1));
    let (typical, median) = *figures.get(figures.len() / 2)?;
    let extremes = [*figures.first()?, *figures.last()?];
    let mut slips =
        extremes.into_iter().map(|(odd, figure)| UnitSlip { odd, typical, ratio: figure / median });
    slips.find(|slip| slip.factor() > LARGEST_RATIO)
}

impl<T> UnitSlip<T> {
    fn factor(&self) -> f64 {
        self.ratio.max(1.0 / self.ratio)
    }

    /// The cause for a message. `reference` names the typical figure.
    pub fn cause(&self, reference: &str, unit: &str) -> String {
        let direction = if self.ratio < 1.0 { "less" } else { "more" };
        format!(
            "this is {:.0} times {direction} than {reference}, so one of the two seems to be in another unit: \
             write both in {unit}",
            self.factor()
        )
    }
}
