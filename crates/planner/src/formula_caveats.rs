//! Where the formulas have to guess at a job, and nothing measured has put them right.

use profile_agent_core::job::Workload;
use profile_agent_core::trainers::SampleLengths;

use crate::cost::Evidence;
use crate::note::Note;

pub(crate) fn formula_caveats(job: &Workload, evidence: &Evidence) -> Vec<Note> {
    let mut notes = Vec::new();
    let parts = job.arguments.unfamiliar_parts();
    if !parts.is_empty() && evidence.profile.sets.is_empty() {
        notes.push(Note::UnfamiliarArchitecture(parts));
    }
    match (job.model.sample_length, job.arguments.sample_lengths()) {
        (None, SampleLengths::Varying) => notes.extend(job.model.seq_length.map(Note::SampleLengthAssumed)),
        (Some(_), SampleLengths::Fixed) => notes.push(Note::SampleLengthUnused),
        _ => {}
    }
    notes
}
