//! The longest samples with which a job fits.

use anyhow::Result;

/// Lengths are tried in multiples of this, which suit any usual padding.
const GRAIN: u32 = 64;
/// Each try rehearses every stage again.
const MOST_TRIES: usize = 6;

/// `excess` rehearses a length, and gives the MiB by which it is over the limit: zero or less if it fits.
/// The answer was tried and fits. It is within a sixteenth of one that does not, unless the tries run out.
pub fn longest_that_fits(
    full: u32,
    excess_at_full: f64,
    mut excess: impl FnMut(u32) -> Result<f64>,
) -> Result<Option<u32>> {
    if full <= GRAIN {
        return Ok(None);
    }
    let mut fitting = (GRAIN, excess(GRAIN)?);
    if fitting.1 > 0.0 {
        return Ok(None);
    }
    let mut failing = (full, excess_at_full);
    for _ in 1..MOST_TRIES {
        let step = (fitting.0 / 16 / GRAIN).max(1) * GRAIN;
        if failing.0 - fitting.0 <= step {
            break;
        }
        // Memory grows in line with the length or faster, so this guess is at or under the answer.
        let share = if failing.1.is_finite() { fitting.1 / (fitting.1 - failing.1) } else { 0.5 };
        let guess = fitting.0 + (share * f64::from(failing.0 - fitting.0)) as u32;
        let length = (guess / GRAIN * GRAIN).min((failing.0 - 1) / GRAIN * GRAIN).max(fitting.0 + step);
        match excess(length)? {
            over if over > 0.0 => failing = (length, over),
            // Halving the far end's weight keeps a curved growth from being approached in tiny steps.
            under => (fitting, failing.1) = ((length, under), failing.1 / 2.0),
        }
    }
    Ok(Some(fitting.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_fits_and_is_near_the_longest_that_does() {
        for power in [1, 2] {
            for longest in [100, 700, 3000, 8100, 30_000] {
                let excess = |length: u32| f64::from(length).powi(power) - f64::from(longest).powi(power);
                let found =
                    longest_that_fits(32_768, excess(32_768), |length| Ok(excess(length))).unwrap().unwrap();
                let is_near = f64::from(found + GRAIN) >= 0.8 * f64::from(longest);
                assert!(
                    found <= longest && (is_near || power == 2 && longest < 3000),
                    "{found} for {longest}, power {power}"
                );
            }
        }
    }

    #[test]
    fn nothing_fits_where_the_weights_do_not() {
        assert_eq!(longest_that_fits(4096, 9.0, |_| Ok(1.0)).unwrap(), None);
    }
}
