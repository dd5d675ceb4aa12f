//! The layouts that rehearsals have ruled out for another reason than their figures.

use profile_agent_core::job::Layout;

/// One refusal may be due to any of a layout's values. This many with the same techniques point to those.
const REFUSALS_OF_A_TECHNIQUE: usize = 2;

/// Layouts are in their usual form.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Refusals {
    /// The trainer does not start in them, or builds another model.
    pub refused: Vec<Layout>,
    /// They ran out of memory before every stage had its figures.
    pub too_large: Vec<Layout>,
    /// These start, so no technique of theirs is at fault.
    pub started: Vec<Layout>,
}

impl Refusals {
    pub fn rule_out(&self, layout: &Layout) -> bool {
        if self.refused.contains(layout) || self.too_large.contains(layout) {
            return true;
        }
        if self.refused.len() < REFUSALS_OF_A_TECHNIQUE {
            return false;
        }
        let own = layout.techniques_beyond(&self.started);
        let has_all_that_was_new = |refused: &&Layout| {
            let suspects = refused.techniques_beyond(&self.started);
            !suspects.is_empty() && suspects.iter().all(|technique| own.contains(technique))
        };
        self.refused.iter().filter(has_all_that_was_new).count() >= REFUSALS_OF_A_TECHNIQUE
    }
}
