//! The collectives. Each gives what it would if every rank had passed the same values as this one.

use null_cann::{Call, Cause, Dtype};

use super::buffers::{Buffer, Result};
use super::communicators::Group;
use super::{RUNTIME_FAILED, mail};
use crate::contents::Loss;
use crate::element::{load, store};
use crate::runtime::as_collective;
use crate::session::{settings, state};
use crate::{SUCCESS, Status, array};

const SUM: i32 = 0;
const PRODUCT: i32 = 1;
const SEND: i32 = 0;

/// A reduction goes through the host, so only counts and scalars get one. Larger buffers are copied as they are.
const MOST_INTEGERS_REDUCED: usize = 1 << 17;
const MOST_FLOATS_REDUCED: usize = 1 << 12;

impl Group {
    /// Records a collective and does its work. `largest` is the larger of its buffers.
    fn run(
        &self,
        name: &str,
        largest: Buffer,
        peer: Option<u32>,
        work: impl FnOnce() -> Result<()>,
    ) -> Status {
        let (communicator, dtype, elements) = (self.index, largest.dtype, largest.count as u64);
        state().recorder.record(Call::Collective {
            name: name.to_owned(),
            communicator,
            dtype,
            elements,
            peer,
        });
        match as_collective(None, work) {
            Ok(()) => SUCCESS,
            Err(cause) => {
                state().recorder.fail(format!("{name}: {cause}"));
                RUNTIME_FAILED
            }
        }
    }

    fn reduce(&self, received: Buffer, sent: Buffer, operation: i32) -> Result<()> {
        let limit = if sent.dtype.is_integer() { MOST_INTEGERS_REDUCED } else { MOST_FLOATS_REDUCED };
        // The least and the greatest of equal values are that value.
        if sent.count > limit || self.ranks == 1 || ![SUM, PRODUCT].contains(&operation) {
            return received.copy_from(sent);
        }
        let ranks = self.ranks as f64;
        let mut bytes = sent.read()?;
        for element in bytes.chunks_exact_mut(sent.dtype.bytes()) {
            // SAFETY: The chunk holds one element.
            let value = unsafe { load(sent.dtype, element.as_ptr()) };
            let reduced = if operation == SUM { value * ranks } else { value.powf(ranks) };
            // SAFETY: Likewise.
            unsafe { store(sent.dtype, element.as_mut_ptr(), reduced) };
        }
        received.write(&bytes)
    }

    /// Fills each rank's equal share of the buffer with the same values.
    fn repeat(&self, received: Buffer, share: Buffer) -> Result<()> {
        (0..self.ranks).try_for_each(|rank| received.part(rank * share.count, share.count).copy_from(share))
    }

    fn own_share(&self, whole: Buffer) -> Buffer {
        let count = whole.count / self.ranks;
        whole.part(self.rank * count, count)
    }

    /// A buffer whose shares are unequal: the whole of it, and each rank's share.
    ///
    /// # Safety
    /// Both arrays must have an entry for each rank.
    unsafe fn shares(
        &self,
        start: Buffer,
        counts: *const usize,
        firsts: *const usize,
    ) -> (Buffer, Vec<Buffer>) {
        // SAFETY: The caller vouches for them.
        let (counts, firsts) = unsafe { (array(counts, self.ranks), array(firsts, self.ranks)) };
        let shares = firsts.iter().zip(counts).map(|(&first, &count)| start.part(first, count));
        (start.part(0, counts.iter().sum()), shares.collect())
    }
}

fn zeroes_from_peer(name: &'static str, received: Buffer) -> Result<()> {
    as_collective(Some(Loss { cause: Cause::Peer, operator: name, dtype: received.dtype }), || {
        received.zero()
    })
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclAllReduce(
    from: usize,
    to: usize,
    count: usize,
    dtype: i32,
    operation: i32,
    group: &Group,
    stream: usize,
) -> Status {
    let [sent, received] = [from, to].map(|address| Buffer::new(address, count, dtype, stream));
    group.run("HcclAllReduce", sent, None, || group.reduce(received, sent, operation))
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclReduce(
    from: usize,
    to: usize,
    count: usize,
    dtype: i32,
    operation: i32,
    root: u32,
    group: &Group,
    stream: usize,
) -> Status {
    let [sent, received] = [from, to].map(|address| Buffer::new(address, count, dtype, stream));
    let is_root = root as usize == group.rank;
    group.run("HcclReduce", sent, Some(root), || {
        if is_root { group.reduce(received, sent, operation) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclReduceScatter(
    from: usize,
    to: usize,
    count: usize,
    dtype: i32,
    operation: i32,
    group: &Group,
    stream: usize,
) -> Status {
    let sent = Buffer::new(from, count * group.ranks, dtype, stream);
    let received = Buffer::new(to, count, dtype, stream);
    group.run("HcclReduceScatter", sent, None, || group.reduce(received, group.own_share(sent), operation))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_HcclReduceScatterV(
    from: usize,
    counts: *const usize,
    firsts: *const usize,
    to: usize,
    count: usize,
    dtype: i32,
    operation: i32,
    group: &Group,
    stream: usize,
) -> Status {
    // SAFETY: HCCL's contract gives both arrays an entry for each rank.
    let (sent, shares) = unsafe { group.shares(Buffer::new(from, 0, dtype, stream), counts, firsts) };
    let received = Buffer::new(to, count, dtype, stream);
    group.run("HcclReduceScatterV", sent, None, || {
        group.reduce(received, shares[group.rank].part(0, count), operation)
    })
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclAllGather(
    from: usize,
    to: usize,
    count: usize,
    dtype: i32,
    group: &Group,
    stream: usize,
) -> Status {
    let sent = Buffer::new(from, count, dtype, stream);
    let received = Buffer::new(to, count * group.ranks, dtype, stream);
    group.run("HcclAllGather", received, None, || group.repeat(received, sent))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_HcclAllGatherV(
    from: usize,
    count: usize,
    to: usize,
    counts: *const usize,
    firsts: *const usize,
    dtype: i32,
    group: &Group,
    stream: usize,
) -> Status {
    let sent = Buffer::new(from, count, dtype, stream);
    // SAFETY: HCCL's contract gives both arrays an entry for each rank.
    let (received, shares) = unsafe { group.shares(Buffer::new(to, 0, dtype, stream), counts, firsts) };
    group.run("HcclAllGatherV", received, None, || shares.iter().try_for_each(|share| share.copy_from(sent)))
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclAlltoAll(
    from: usize,
    count: usize,
    dtype: i32,
    to: usize,
    _received_count: usize,
    _received_dtype: i32,
    group: &Group,
    stream: usize,
) -> Status {
    let [sent, received] = [from, to].map(|address| Buffer::new(address, count * group.ranks, dtype, stream));
    group.run("HcclAlltoAll", sent, None, || group.repeat(received, group.own_share(sent)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_HcclAlltoAllV(
    from: usize,
    sent_counts: *const usize,
    sent_firsts: *const usize,
    dtype: i32,
    to: usize,
    received_counts: *const usize,
    received_firsts: *const usize,
    _received_dtype: i32,
    group: &Group,
    stream: usize,
) -> Status {
    let [sent, received] = [from, to].map(|address| Buffer::new(address, 0, dtype, stream));
    // SAFETY: HCCL's contract gives every array an entry for each rank.
    let (sent, sent_shares) = unsafe { group.shares(sent, sent_counts, sent_firsts) };
    // SAFETY: Likewise.
    let (received, shares) = unsafe { group.shares(received, received_counts, received_firsts) };
    let largest = if received.count > sent.count { received } else { sent };
    let own = sent_shares[group.rank];
    group.run("HcclAlltoAllV", largest, None, || shares.iter().try_for_each(|share| share.copy_from(own)))
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclScatter(
    from: usize,
    to: usize,
    count: usize,
    dtype: i32,
    root: u32,
    group: &Group,
    stream: usize,
) -> Status {
    let received = Buffer::new(to, count, dtype, stream);
    if root as usize != group.rank {
        return group.run("HcclScatter", received, Some(root), || zeroes_from_peer("HcclScatter", received));
    }
    let sent = Buffer::new(from, count * group.ranks, dtype, stream);
    group.run("HcclScatter", sent, Some(root), || received.copy_from(group.own_share(sent)))
}

/// The root mirrors this rank, so the buffer keeps its values. The exception is Megatron's three flags, which
/// are zeroes on ranks that hold no data. With those, the rank would not train.
#[unsafe(no_mangle)]
extern "C" fn null_HcclBroadcast(
    address: usize,
    count: usize,
    dtype: i32,
    root: u32,
    group: &Group,
    stream: usize,
) -> Status {
    let buffer = Buffer::new(address, count, dtype, stream);
    group.run("HcclBroadcast", buffer, Some(root), || {
        let flags = settings().root_flags;
        let may_be_flags =
            root as usize != group.rank && buffer.dtype == Dtype::Int64 && count == flags.len();
        if may_be_flags && buffer.read()?.iter().all(|&byte| byte == 0) {
            buffer.write(flags.map(|flag| i64::from(flag).to_ne_bytes()).as_flattened())?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclSend(
    address: usize,
    count: usize,
    dtype: i32,
    peer: u32,
    group: &Group,
    stream: usize,
) -> Status {
    let sent = Buffer::new(address, count, dtype, stream);
    group.run("HcclSend", sent, Some(peer), || mail::post(sent))
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclRecv(
    address: usize,
    count: usize,
    dtype: i32,
    peer: u32,
    group: &Group,
    stream: usize,
) -> Status {
    let received = Buffer::new(address, count, dtype, stream);
    group.run("HcclRecv", received, Some(peer), || match mail::collect(received) {
        Some(shape) => received.write(&shape),
        None => zeroes_from_peer("HcclRecv", received),
    })
}

/// An `HcclSendRecvItem`.
#[repr(C)]
struct Item {
    direction: i32,
    address: usize,
    count: usize,
    dtype: i32,
    peer: u32,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_HcclBatchSendRecv(
    items: *const Item,
    count: u32,
    group: &Group,
    stream: usize,
) -> Status {
    // SAFETY: HCCL's contract gives the array that many items.
    for item in unsafe { array(items, count as usize) } {
        let exchange = if item.direction == SEND { null_HcclSend } else { null_HcclRecv };
        let status = exchange(item.address, item.count, item.dtype, item.peer, group, stream);
        if status != SUCCESS {
            return status;
        }
    }
    SUCCESS
}
