//! The layout that a job's arguments describe.

use super::stages::Stages;
use super::table::{Flag, flag};
use crate::job::{Arguments, Layout, Recompute, Trainers};

impl Arguments {
    /// The layout flag for flag, so `sp` may be on with `tp` 1. `dp` is 1 where the devices are unknown.
    /// The error is the flag whose value makes no sense.
    pub fn layout(&self, devices: Option<u32>) -> Result<Layout, Flag> {
        // No layout can be judged where these make no sense.
        self.positive(flag::GLOBAL_BATCH_SIZE)?;
        self.positive(flag::EXPERT_TENSOR_PARALLEL_SIZE)?;
        self.positive(flag::NUM_LAYERS)?;
        let size = |flag| self.positive(flag).map(|size| size.unwrap_or(1));
        let mut layout = Layout {
            tp: size(flag::TENSOR_MODEL_PARALLEL_SIZE)?,
            sp: self.has(flag::SEQUENCE_PARALLEL),
            ep: size(flag::EXPERT_MODEL_PARALLEL_SIZE)?,
            cp: size(flag::CONTEXT_PARALLEL_SIZE)?,
            pp: size(flag::PIPELINE_MODEL_PARALLEL_SIZE)?,
            mbs: size(flag::MICRO_BATCH_SIZE)?,
            dist_opt: self.has(flag::USE_DISTRIBUTED_OPTIMIZER),
            recompute: self.recompute()?,
            ..Layout::default()
        };
        if self.has(flag::NUM_EXPERTS) {
            layout.etp = self.expert_tp().filter(|&size| size != layout.tp);
        }
        let stages = self.stages()?;
        layout.vpp = stages.vpp;
        layout.num_layer_list = stages.list;
        let replica = layout.tp.saturating_mul(layout.pp).saturating_mul(layout.cp);
        layout.dp = devices.map_or(1, |devices| (devices / replica).max(1));
        Ok(layout)
    }

    pub fn stages(&self) -> Result<Stages, Flag> {
        Stages::read(self)
    }

    pub fn global_batch_size(&self) -> Option<u32> {
        self.count(flag::GLOBAL_BATCH_SIZE)
    }

    /// The tensor-parallel size of the experts, where it does not simply follow `tp`.
    pub fn expert_tp(&self) -> Option<u32> {
        if self.trainers() == Trainers::DEEPSPEED {
            return (!self.has(flag::ENABLE_EXPERT_TENSOR_PARALLELISM)).then_some(1);
        }
        self.count(flag::EXPERT_TENSOR_PARALLEL_SIZE).filter(|&size| size > 0)
    }

    fn recompute(&self) -> Result<Recompute, Flag> {
        let count = self.value(flag::RECOMPUTE_NUM_LAYERS).map(str::parse::<u32>).transpose();
        let count = count.map_err(|_| flag::RECOMPUTE_NUM_LAYERS)?;
        if self.has(flag::RECOMPUTE_ACTIVATIONS) || self.is(flag::RECOMPUTE_GRANULARITY, "selective") {
            return Ok(Recompute::Selective);
        }
        if !self.is(flag::RECOMPUTE_GRANULARITY, "full") && !self.has(flag::CHECKPOINT_ACTIVATIONS) {
            return Ok(Recompute::Off);
        }
        // Under the method `uniform` the count is the size of a group, and every layer is recomputed.
        Ok(Recompute::of_layers(count.filter(|_| self.is(flag::RECOMPUTE_METHOD, "block"))))
    }

    /// The value of a flag that must be 1 or more if it is passed.
    fn positive(&self, flag: Flag) -> Result<Option<u32>, Flag> {
        match self.has(flag) {
            true => self.count(flag).filter(|&count| count > 0).map(Some).ok_or(flag),
            false => Ok(None),
        }
    }
}
