//! The flags that pin or bound the dimensions of a layout.

use clap::Args;
use profile_agent_planner::search::{Allowed, Space};

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Bounds, each as 2, 1,2,4, 2-8 or 4-")]
pub struct Bounds {
    /// Tensor-parallel sizes [default: up to a node, and more if nothing fits].
    #[arg(long)]
    tp: Option<Allowed>,
    /// Sequence parallelism.
    #[arg(long, value_name = "0|1")]
    sp: Option<Allowed>,
    /// Expert-parallel sizes.
    #[arg(long)]
    ep: Option<Allowed>,
    /// Context-parallel sizes [default: those that leave a device 1024 tokens or more].
    #[arg(long)]
    cp: Option<Allowed>,
    /// Pipeline stages.
    #[arg(long)]
    pp: Option<Allowed>,
    /// Virtual stages on each pipeline stage.
    #[arg(long)]
    vpp: Option<Allowed>,
    /// Data-parallel sizes.
    #[arg(long)]
    dp: Option<Allowed>,
    /// Sequences in a micro-batch [default: up to 64].
    #[arg(long, visible_alias = "mbs", value_name = "MBS")]
    micro_batch_size: Option<Allowed>,
    /// The distributed optimizer.
    #[arg(long, value_name = "0|1")]
    dist_opt: Option<Allowed>,
    /// Recompute of whole layers.
    #[arg(long, value_name = "0|1")]
    recompute: Option<Allowed>,
    /// Recompute of the attention core.
    #[arg(long, value_name = "0|1")]
    selective_recompute: Option<Allowed>,
    /// Give every stage as many layers.
    #[arg(long)]
    even_stages: bool,
}

impl Bounds {
    pub fn space(self) -> Space {
        Space {
            tp: self.tp.unwrap_or_default(),
            sp: self.sp.unwrap_or_default(),
            ep: self.ep.unwrap_or_default(),
            cp: self.cp.unwrap_or_default(),
            pp: self.pp.unwrap_or_default(),
            vpp: self.vpp.unwrap_or_default(),
            dp: self.dp.unwrap_or_default(),
            mbs: self.micro_batch_size.unwrap_or_default(),
            dist_opt: self.dist_opt.unwrap_or_default(),
            recompute: self.recompute.unwrap_or_default(),
            selective_recompute: self.selective_recompute.unwrap_or_default(),
            even_stages: self.even_stages,
        }
    }
}
