//! What small runs tell of the job that they stand for.

use profile_agent_core::job::ModelSizes;
use profile_agent_core::profile::Run;
use profile_agent_core::trainers::Relation;

use super::small_run::LAYERS;
use crate::cost::{self, Evidence};

/// Whether some of `runs` are cut down from `planned`, and none is of another model.
pub fn are_cut_down(runs: &[Run], planned: &ModelSizes) -> bool {
    let mut has_cut_down_run = false;
    for run in runs {
        let model = run.model();
        let relation = model.relation_to(planned);
        if model.hidden_size.is_none() || relation < Relation::Scaled {
            return false;
        }
        let has_fewer_layers = model.num_layers < planned.num_layers;
        // A model that is this shallow to begin with is cut in width alone.
        let is_narrower = relation == Relation::Scaled && model.num_layers <= Some(LAYERS);
        has_cut_down_run |= has_fewer_layers || is_narrower;
    }
    has_cut_down_run
}

/// What whole and cut-down `runs`, oldest first, teach about `planned`. A scaled run counts as a whole
/// only, since its blocks communicate over fewer devices than they would.
pub fn evidence_about(planned: &ModelSizes, runs: &[Run]) -> Evidence {
    let has_same_blocks = |run: &&Run| run.model().relation_to(planned) >= Relation::SameBlocks;
    let with_same_blocks: Vec<Run> = runs.iter().filter(has_same_blocks).cloned().collect();
    let Evidence { profile, profiled, .. } = cost::evidence(&with_same_blocks);
    Evidence { profile, profiled, ..cost::evidence(runs) }
}
