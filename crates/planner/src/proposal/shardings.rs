//! The ways in which a job under FSDP could be sharded.

use profile_agent_core::capture::Sharding;

/// The job's own way on so many ranks. A group that spanned all ranks still does.
pub(super) fn on_ranks(captured: &Sharding, captured_ranks: u32, ranks: u32) -> Sharding {
    let keeps_its_size = captured.shard_size < captured_ranks && ranks.is_multiple_of(captured.shard_size);
    Sharding { shard_size: if keeps_its_size { captured.shard_size } else { ranks }, ..captured.clone() }
}

/// The other ways. A group is all ranks, or a power of two of devices or of nodes.
pub(super) fn others(own: &Sharding, ranks: u32, devices_per_node: u32) -> Vec<Sharding> {
    let powers = (0..u32::BITS).map(|power| 1_u32 << power);
    let mut sizes: Vec<u32> =
        powers.flat_map(|power| [power, power.saturating_mul(devices_per_node)]).collect();
    sizes.retain(|size| *size > 1 && ranks.is_multiple_of(*size) && !own.needs_all_ranks);
    sizes.extend([ranks, own.shard_size]);
    sizes.sort_unstable();
    sizes.dedup();
    // A model that is sharded as one unit is gathered from its forward to its backward in any case.
    let modes = if own.is_one_unit { vec![own.reshards] } else { vec![true, false] };
    let mut ways = Vec::new();
    for shard_size in sizes.into_iter().rev() {
        ways.extend(modes.iter().map(|&reshards| Sharding { shard_size, reshards, ..own.clone() }));
    }
    ways.retain(|way| way != own);
    ways
}

/// Whether `one` needs no more memory than `other`.
pub(super) fn needs_no_more(one: Option<&Sharding>, other: Option<&Sharding>) -> bool {
    one.zip(other)
        .is_none_or(|(one, other)| one.shard_size >= other.shard_size && (one.reshards || !other.reshards))
}
