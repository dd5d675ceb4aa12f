//! Numbers with either decimal mark, and with grouped digits.

/// The character before a number's fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DecimalMark {
    Point,
    Comma,
}

impl DecimalMark {
    /// The mark that a cell proves its file to use: `0,031` does, `1,234` does not.
    pub(super) fn shown_by(cell: &str) -> Option<Self> {
        if !cell.contains(['.', ',']) {
            return None;
        }
        match (Self::Point.read(cell), Self::Comma.read(cell)) {
            (Some(_), None) => Some(Self::Point),
            (None, Some(_)) => Some(Self::Comma),
            _ => None,
        }
    }

    pub(super) fn read(self, cell: &str) -> Option<f64> {
        let (mark, grouping) = match self {
            Self::Point => ('.', ','),
            Self::Comma => (',', '.'),
        };
        if !cell.contains(grouping)
            && let Ok(value) = cell.parse::<f64>()
        {
            return value.is_finite().then_some(value);
        }
        let cell = cell.replace('\u{2212}', "-");
        let (whole, fraction) = cell.split_once(mark).unwrap_or((&cell, ""));
        let groups: Vec<_> = whole.split([grouping, ' ', '\u{a0}', '\u{202f}', '\'', '’']).collect();
        let first = groups[0].trim_start_matches(['-', '+']);
        let in_threes = (1..=3).contains(&first.len())
            && !first.starts_with('0')
            && groups[1..].iter().all(|group| group.len() == 3 && group.bytes().all(|b| b.is_ascii_digit()));
        if groups.len() > 1 && !in_threes {
            return None;
        }
        format!("{}.{fraction}", groups.concat()).parse().ok().filter(|value: &f64| value.is_finite())
    }
}
