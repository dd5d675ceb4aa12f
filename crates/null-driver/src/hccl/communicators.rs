//! Communicators. Creating one meets no peer, and takes none of the device.

use null_cann::Communicator;

use super::BAD_PARAMETER;
use crate::session::{settings, state};
use crate::{Out, SUCCESS, Status, answer, succeed, write_text};

const DEFAULT_BUFFER_MIB: u64 = 200;
const ROOT_INFO_BYTES: usize = 4108;
/// HCCL says how many of the configuration's features it knows, and this is more than there are.
const FEATURES: u32 = 16;

/// What an `HcclComm` points to.
pub struct Group {
    /// Its place in the report's communicators.
    pub index: usize,
    pub ranks: usize,
    pub rank: usize,
}

/// The start of an `HcclCommConfig`.
#[repr(C)]
struct Configuration {
    _header: [u8; 24],
    buffer_mib: u32,
}

fn create(ranks: u32, rank: u32, configuration: Option<&Configuration>, out: Out<Box<Group>>) -> Status {
    if rank >= ranks {
        return BAD_PARAMETER;
    }
    // Beside a real CANN this is the driver's first call, and the report is due from here on.
    settings();
    let configured = configuration.map(|given| given.buffer_mib).filter(|mib| ![0, u32::MAX].contains(mib));
    let from_environment = || std::env::var("HCCL_BUFFSIZE").ok()?.trim().parse::<u32>().ok();
    let buffer_mib = configured.or_else(from_environment).map_or(DEFAULT_BUFFER_MIB, u64::from);
    let communicators = &mut state().recorder.communicators;
    communicators.push(Communicator { ranks, rank, buffer_bytes: buffer_mib << 20 });
    answer(
        out,
        Box::new(Group { index: communicators.len() - 1, ranks: ranks as usize, rank: rank as usize }),
    )
}

succeed!(HcclGroupStart, HcclGroupEnd, HcclSetConfig);
// With `HCCL_ZERO_COPY`, torch_npu shows HCCL its allocator's memory through these.
succeed!(
    HcclCommSetMemoryRange,
    HcclCommUnsetMemoryRange,
    HcclCommActivateCommMemory,
    HcclCommDeactivateCommMemory
);

#[unsafe(no_mangle)]
extern "C" fn null_HcclGetRootInfo(info: Out<[u8; ROOT_INFO_BYTES]>) -> Status {
    answer(info, [0; ROOT_INFO_BYTES])
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclCommInitRootInfo(ranks: u32, _info: usize, rank: u32, out: Out<Box<Group>>) -> Status {
    create(ranks, rank, None, out)
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclCommInitRootInfoConfig(
    ranks: u32,
    _info: usize,
    rank: u32,
    configuration: Option<&Configuration>,
    out: Out<Box<Group>>,
) -> Status {
    create(ranks, rank, configuration, out)
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclCommDestroy(_group: Option<Box<Group>>) -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclGetCommName(group: &Group, name: Out<[u8; 128]>) -> Status {
    write_text(name, &format!("null{}", group.index))
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclGetRankSize(group: &Group, ranks: Out<u32>) -> Status {
    answer(ranks, group.ranks as u32)
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclGetRankId(group: &Group, rank: Out<u32>) -> Status {
    answer(rank, group.rank as u32)
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclGetCommAsyncError(_group: usize, error: Out<Status>) -> Status {
    answer(error, SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn null_HcclGetCommConfigCapability() -> u32 {
    FEATURES
}
