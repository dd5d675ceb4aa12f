//! What a search's answer does not show: what was pinned, and what other switches would do.

use profile_agent_core::trainers::{Flag, Pin, Role, Rulebook};

use crate::cost::{Estimate, Refusal};
use crate::note::Note;
use crate::planner::Planner;
use crate::problem::CostModelKind;
use crate::search::{Space, much_faster, pins_in, smallest_change};

impl Planner {
    /// The notes on a search of `space` whose answer is `best`, or in which nothing fits.
    pub fn remarks(&self, space: &Space, best: Option<&Estimate>) -> Result<Vec<Note>, Refusal> {
        if self.problem.cost_model == CostModelKind::Tinker {
            return Ok(Vec::new());
        }
        let mut notes = self.remarks_on_pins(space, best)?;
        // Only a script can be given other switches, and the loaded library has no time for a second search.
        if self.problem.script.is_some() {
            notes.extend(self.suggestion(space, best)?);
        }
        Ok(notes)
    }

    fn remarks_on_pins(&self, space: &Space, best: Option<&Estimate>) -> Result<Vec<Note>, Refusal> {
        let rules = Rulebook::of(&self.problem.workload);
        let draft = best.and_then(|best| rules.draft(&best.layout).ok());
        let mut lost: Vec<Flag> = draft.iter().flat_map(|draft| draft.lost_switches()).collect();
        lost.retain(|flag| !space.searches_switches || flag.role() != Role::Priced);
        let (held, all) = (pins_in(&self.problem.workload, space)?, rules.pins());

        let mut notes = Vec::new();
        for flag in rules.unpriced_with_needs().filter(|flag| !space.switches.drops(flag.name())) {
            let of_flag = all.iter().filter(|pin| pin.flag == flag);
            let (pins, released): (Vec<Pin>, Vec<Pin>) = of_flag.partition(|pin| held.contains(pin));
            let is_moved = |pin: &&Pin| best.is_some_and(|best| best.layout.get(pin.dimension) != pin.value);
            if !lost.contains(&flag) {
                notes.push(Note::Pinned { flag, pins });
                notes.extend(released.iter().filter(is_moved).copied().map(Note::Unpinned));
            }
        }
        notes.extend(lost.into_iter().map(Note::SwitchLost));
        Ok(notes)
    }

    fn suggestion(&self, space: &Space, best: Option<&Estimate>) -> Result<Option<Note>, Refusal> {
        let (model, job, limit_bytes) = (self.full_model(), &self.problem.workload, self.problem.limit_bytes);
        let found = match best {
            Some(_) if space.searches_switches => None,
            Some(best) => much_faster(model, job, space, limit_bytes, best.step_ns())?,
            None => smallest_change(model, job, space, limit_bytes)?,
        };
        let Some(found) = found else { return Ok(None) };
        let layout = self.settle(&found.layout)?.layout_with_switches();
        Ok(match best {
            None => Some(Note::WouldFit(layout)),
            Some(_) if layout.switches == space.switches => None,
            Some(best) => Some(Note::WouldBeFaster { layout, speed: best.step_ns() / found.step_ns }),
        })
    }
}
