//! Numbers with either decimal mark, and with grouped digits.
//!
//! Most cells can be read in one way only. One such as `2.140` takes its meaning from the cells around it.

/// What a column's numbers are like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Numbers {
    /// No fractions, so `2.048` can only have grouped digits.
    Whole,
    /// All below 1,000, so `2,048` can only be a fraction.
    Small,
    Any,
}

/// The character before a number's fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DecimalMark {
    Point,
    Comma,
}

/// What a cell may mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reading {
    NoNumber,
    /// With the decimal mark that the cell proves its file to use: `0,031` proves one, and `31` none.
    One(f64, Option<DecimalMark>),
    /// The cell has one point or comma, which is `mark` if it is a decimal mark.
    Either {
        mark: DecimalMark,
        fraction: f64,
        grouped: f64,
    },
}

impl Reading {
    pub(super) fn of(cell: &str, numbers: Numbers) -> Self {
        use DecimalMark::{Comma, Point};
        if cell.contains(|c| half_width(c) != c) {
            return Self::of(&cell.chars().map(half_width).collect::<String>(), numbers);
        }
        if !cell.contains(['.', ',']) {
            return Point.read(cell).map_or(Self::NoNumber, |value| Self::One(value, None));
        }
        let (mark, fraction, grouped) = match (Point.read(cell), Comma.read(cell)) {
            (None, None) => return Self::NoNumber,
            (Some(value), None) => return Self::One(value, Some(Point)),
            (None, Some(value)) => return Self::One(value, Some(Comma)),
            (Some(with_point), Some(with_comma)) if cell.contains('.') => (Point, with_point, with_comma),
            (Some(with_point), Some(with_comma)) => (Comma, with_comma, with_point),
        };
        match numbers {
            Numbers::Whole if fraction.fract() != 0.0 => Self::One(grouped, Some(mark.other())),
            Numbers::Small => Self::One(fraction, Some(mark)),
            Numbers::Whole | Numbers::Any => Self::Either { mark, fraction, grouped },
        }
    }
}

/// Chinese input methods type digits and marks in a full-width form, which lies at a fixed distance from ASCII.
fn half_width(c: char) -> char {
    const DISTANCE: u32 = '０' as u32 - '0' as u32;
    if ('！'..='～').contains(&c) { char::from_u32(u32::from(c) - DISTANCE).unwrap_or(c) } else { c }
}

/// A number that has no fraction unless it can be read in no other way: `1.024` is 1024, and `0.5` a half.
pub fn grouped_number(text: &str) -> Option<f64> {
    match Reading::of(text, Numbers::Any) {
        Reading::NoNumber => None,
        Reading::One(value, _) | Reading::Either { grouped: value, .. } => Some(value),
    }
}

/// What the cells of one or more columns show of how they are written.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Habits {
    uses_point: bool,
    uses_comma: bool,
    pub has_commas: bool,
    /// A number of four digits or more has them in one piece.
    pub has_ungrouped: bool,
}

impl Habits {
    pub(super) fn learn(&mut self, cell: &str, numbers: Numbers) {
        const GROUP_DIGITS: usize = 3;
        let reading = Reading::of(cell, numbers);
        if reading == Reading::NoNumber {
            return;
        }
        self.uses_point |= matches!(reading, Reading::One(_, Some(DecimalMark::Point)));
        self.uses_comma |= matches!(reading, Reading::One(_, Some(DecimalMark::Comma)));
        self.has_commas |= cell.contains(',');
        self.has_ungrouped |= cell.bytes().take_while(u8::is_ascii_digit).count() > GROUP_DIGITS;
    }

    pub(super) fn and(self, other: Self) -> Self {
        Self {
            uses_point: self.uses_point || other.uses_point,
            uses_comma: self.uses_comma || other.uses_comma,
            has_commas: self.has_commas || other.has_commas,
            has_ungrouped: self.has_ungrouped || other.has_ungrouped,
        }
    }

    pub(super) fn shows_a_mark(self) -> bool {
        self.uses_point || self.uses_comma
    }

    /// `None` where the cells show neither mark, or both.
    pub(super) fn decimal_mark(self) -> Option<DecimalMark> {
        match (self.uses_point, self.uses_comma) {
            (true, false) => Some(DecimalMark::Point),
            (false, true) => Some(DecimalMark::Comma),
            _ => None,
        }
    }
}

impl DecimalMark {
    fn other(self) -> Self {
        match self {
            Self::Point => Self::Comma,
            Self::Comma => Self::Point,
        }
    }

    fn character(self) -> char {
        match self {
            Self::Point => '.',
            Self::Comma => ',',
        }
    }

    fn read(self, cell: &str) -> Option<f64> {
        const MINUS_SIGN: char = '\u{2212}';
        let grouping = self.other().character();
        if !cell.contains(grouping)
            && let Ok(value) = cell.parse::<f64>()
        {
            return value.is_finite().then_some(value);
        }
        let cell = cell.replace(MINUS_SIGN, "-");
        let (whole, fraction) = cell.split_once(self.character()).unwrap_or((&cell, ""));
        let groups: Vec<_> = whole.split([grouping, ' ', '\u{a0}', '\u{202f}', '\'', '’']).collect();
        if groups.len() > 1 && !are_thousands(&groups) {
            return None;
        }
        format!("{}.{fraction}", groups.concat()).parse().ok().filter(|value: &f64| value.is_finite())
    }
}

fn are_thousands(groups: &[&str]) -> bool {
    let first = groups[0].trim_start_matches(['-', '+']);
    let has_three_digits = |group: &&str| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit());
    (1..=3).contains(&first.len()) && !first.starts_with('0') && groups[1..].iter().all(has_three_digits)
}
