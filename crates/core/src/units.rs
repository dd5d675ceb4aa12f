//! Sizes and times as people write and read them. Inside, they are bytes and nanoseconds.

pub const MIB: f64 = 1024.0 * 1024.0;
pub const GIB: f64 = 1024.0 * MIB;
pub const NS_PER_US: f64 = 1e3;
pub const NS_PER_MS: f64 = 1e6;
pub const NS_PER_S: f64 = 1e9;

/// Reads a positive size such as `64GiB` or `1.5 GB` as bytes. A bare number is in MiB.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let scale = match text[number.len()..].to_ascii_lowercase().as_str() {
        "b" => Some(1.0),
        "k" | "kib" => Some(1024.0),
        "" | "m" | "mib" => Some(MIB),
        "g" | "gib" => Some(GIB),
        "t" | "tib" => Some(1024.0 * GIB),
        "kb" => Some(1e3),
        "mb" => Some(1e6),
        "gb" => Some(1e9),
        "tb" => Some(1e12),
        _ => None,
    };
    scale
        .zip(number.trim().parse::<f64>().ok())
        .map(|(scale, value)| scale * value)
        .filter(|bytes| (1.0..u64::MAX as f64).contains(bytes))
        .map(|bytes| bytes.round() as u64)
        .ok_or_else(|| format!("{text:?} is not a positive size: write MiB, or a unit as in 64GiB"))
}

/// A size in the binary unit that suits it, such as `1.50 MiB`.
pub fn format_bytes(bytes: f64) -> String {
    match bytes.abs() {
        size if size >= GIB => format!("{:.2} GiB", bytes / GIB),
        size if size >= MIB => format!("{:.2} MiB", bytes / MIB),
        size if size >= 1024.0 => format!("{:.1} KiB", bytes / 1024.0),
        _ => format!("{bytes:.0} B"),
    }
}

/// A time in the unit that suits it, such as `2.10 ms`.
pub fn format_ns(ns: f64) -> String {
    match ns.abs() {
        time if time >= 1e9 => format!("{:.2} s", ns / 1e9),
        time if time >= 1e6 => format!("{:.2} ms", ns / 1e6),
        _ => format!("{:.1} µs", ns / 1e3),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_default_to_mib_and_take_units() {
        assert_eq!(parse_size("57000"), Ok(57000 << 20));
        assert_eq!(parse_size(" 64gib "), Ok(64 << 30));
        assert_eq!(parse_size("1.5 GB"), Ok(1_500_000_000));
    }

    #[test]
    fn sizes_that_mean_nothing_are_refused() {
        for text in ["", "0", "-1", "NaN", "inf", "1e30", "12 apples", "1,5G"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn units_follow_the_magnitude() {
        assert_eq!(format_bytes(-1.5 * MIB), "-1.50 MiB");
        assert_eq!(format_bytes(12.0), "12 B");
        assert_eq!(format_ns(2.1e6), "2.10 ms");
    }
}
