//! Which names in a header mean one column.

/// Units that stand for each other at the end of a name.
const UNITS: [&[&str]; 2] = [
    &["ns", "us", "ms", "s", "sec", "seconds", "min"],
    &["bytes", "kib", "mib", "gib", "kb", "mb", "gb", "b"],
];

/// A column's name without what people vary in it.
pub(super) fn key(name: &str) -> String {
    let kept = name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase);
    // Microseconds are written with the micro sign, the Greek letter or a `u`.
    kept.map(|c| if matches!(c, 'µ' | 'μ') { 'u' } else { c }).collect()
}

/// Whether `found` is the key that pandas or a spreadsheet gives a second column of a name: `step_ms.1`, `step_ms2`.
pub(super) fn is_numbered_copy(found: &str, wanted: &str) -> bool {
    found.strip_prefix(wanted).is_some_and(|number| number.parse::<u8>().is_ok())
}

/// Whether two keys name the same quantity in different units, as `step_s` and `step_ms` do.
pub(super) fn differ_in_unit(found: &str, wanted: &str) -> bool {
    UNITS.iter().any(|units| {
        let Some(quantity) = units.iter().find_map(|unit| wanted.strip_suffix(unit)) else { return false };
        found != wanted && found.strip_prefix(quantity).is_some_and(|unit| units.contains(&unit))
    })
}
