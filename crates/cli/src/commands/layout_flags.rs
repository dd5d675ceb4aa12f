//! The flags that state one layout.

use clap::{Args, value_parser};
use profile_agent_core::job::Layout;

#[derive(Args)]
pub struct LayoutFlags {
    /// Tensor-parallel size.
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    tp: u32,
    /// Pipeline stages.
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pp: u32,
    /// Sequence parallelism.
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(0..=1))]
    sp: u8,
    /// Expert-parallel size.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    ep: u32,
    /// Context-parallel size.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    cp: u32,
    /// Virtual stages on each pipeline stage.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    vpp: u32,
    /// Sequences in a micro-batch.
    #[arg(long, visible_alias = "mbs", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    micro_batch_size: u32,
    /// The distributed optimizer.
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(0..=1))]
    dist_opt: u8,
    /// Recompute whole layers.
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(0..=1))]
    recompute: u8,
    /// Recompute only this many layers of each chunk.
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    recompute_layers: Option<u32>,
    /// Recompute only the attention core.
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(0..=1))]
    selective_recompute: u8,
    /// Layers on each stage, as in 7,9,9,7 [default: as even as possible].
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    num_layer_list: Vec<u32>,
}

impl From<LayoutFlags> for Layout {
    fn from(flags: LayoutFlags) -> Self {
        Self {
            tp: flags.tp,
            sp: flags.sp == 1,
            ep: flags.ep,
            cp: flags.cp,
            pp: flags.pp,
            vpp: flags.vpp,
            dp: 1,
            mbs: flags.micro_batch_size,
            dist_opt: flags.dist_opt == 1,
            recompute: flags.recompute == 1 || flags.recompute_layers.is_some(),
            recompute_layers: flags.recompute_layers,
            selective_recompute: flags.selective_recompute == 1,
            num_layer_list: flags.num_layer_list,
        }
    }
}
