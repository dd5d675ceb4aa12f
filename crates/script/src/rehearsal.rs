//! The script whose training command a rehearsal runs.

use anyhow::Result;
use profile_agent_core::job::{Cluster, Layout, Workload};
use profile_agent_core::trainers::flag;

use super::{ApplyOptions, Dialect, Script, rewrite};

impl Script {
    /// The script as a search or a tune would write it for `job` in `layout`.
    pub fn rehearsing(&self, job: &Workload, layout: &Layout, dialect: Option<Dialect>) -> Result<Self> {
        let options = ApplyOptions {
            seq_length: job.model.seq_length.filter(|length| Some(*length) != self.model().seq_length),
            global_batch_size: Some(job.global_batch_size),
            devices: Some(job.cluster.devices),
            dialect,
            like_tinker: false,
        };
        let script = self.launching(job.cluster).unwrap_or_else(|_| self.clone());
        script.with_layout(layout, &options, &mut Vec::new())
    }

    /// The script on another cluster or with another batch, and under `layout`, else its own.
    pub fn for_rehearsal(
        &self,
        cluster: Cluster,
        batch: Option<u32>,
        layout: Option<&Layout>,
    ) -> Result<Self> {
        // Only the training command is run, so a launcher that cannot be rewritten does no harm.
        let script = self.launching(cluster).unwrap_or_else(|_| self.clone());
        let Some(layout) = layout else {
            let Some(batch) = batch else { return Ok(script) };
            let mut values = script.flags.values();
            values.insert(flag::GLOBAL_BATCH_SIZE.to_string(), batch.to_string());
            return rewrite::rewrite(&script, &values, &mut Vec::new());
        };
        let options = ApplyOptions {
            global_batch_size: batch,
            devices: Some(cluster.devices),
            ..ApplyOptions::default()
        };
        script.with_layout(layout, &options, &mut Vec::new())
    }
}
