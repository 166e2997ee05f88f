//! State that a suspend would break, and the way round each kind.

use crate::{Memory, Reason};
use gpuckpt_cuda::DeviceAttribute;
use std::fs;

/// Why a process cannot be suspended as asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    /// A NIC may hold the physical addresses of its memory.
    #[error(
        "it has {0} open, so a network card may point at its GPU memory; \
         if none does, use --ignore-rdma or GPUCKPT_IGNORE_RDMA=1"
    )]
    RdmaDevice(String),
    /// It has exported a range as a dma-buf.
    #[error("it has exported GPU memory to another device; free that memory first")]
    DmaBuf,
    /// It has a multicast object.
    #[error(
        "it has a multicast object; \
         restart it with GPUCKPT_HIDE_MULTICAST=1, or for NCCL alone with NCCL_NVLS_ENABLE=0"
    )]
    Multicast,
    /// It shares memory through a fabric handle.
    #[error(
        "it shares GPU memory through a fabric handle; \
         restart it with GPUCKPT_HIDE_MULTICAST=1, or for NCCL alone with NCCL_MNNVL_ENABLE=0"
    )]
    Fabric,
    /// It shares resources with a graphics API.
    #[error("it shares resources with a graphics API; unregister them first")]
    Graphics,
    /// The driver's checkpoint would cut a sharing, or could not restore it.
    #[error(
        "it shares GPU memory in a way that only the driver knows (with a process that is not \
         preloaded, or from a pool), which the driver cannot checkpoint; \
         use --keep-context, which leaves the shared memory on the GPU"
    )]
    Shared,
    /// Memory can leave the GPU only with every process that uses it.
    #[error(
        "it shares GPU memory with process {0}; suspend them together, by their pids or with \
         --tree, or use --keep-context, which leaves the shared memory on the GPU"
    )]
    Outsider(u32),
    /// Which memory moves is settled when the first suspend saves it.
    #[error(
        "it was suspended without process {0}, with which it shares GPU memory; \
         resume it, then suspend both"
    )]
    SuspendedApart(u32),
    /// Borrowed memory is in a use that gpuckpt cannot undo and redo.
    #[error(
        "it has exported another process's memory again, or put it behind an array; \
         suspend each process by itself with --keep-context"
    )]
    PinnedImport,
    /// The event lies in another process's memory.
    #[error(
        "it has another process's event open, which the driver cannot checkpoint; \
         destroy the event, or use --keep-context"
    )]
    ImportedEvent,
    /// The driver cannot restore host memory from `cuMemCreate`, and gpuckpt has not served it.
    #[error(
        "it has host memory from cuMemCreate, which the driver cannot restore; restart it without \
         GPUCKPT_REMAP=0, or for NCCL with NCCL_CUMEM_HOST_ENABLE=0, or use --keep-context"
    )]
    HostHandle,
    /// The driver's checkpoint does not support managed memory.
    #[error(
        "it has managed memory, which the driver cannot checkpoint; \
         use --keep-context, which leaves that memory where it is"
    )]
    Managed,
    /// The same holds for a module's variable.
    #[error(
        "it has a __managed__ variable, which the driver cannot checkpoint; \
         use --keep-context, which leaves that memory where it is"
    )]
    ManagedVariable,
    /// The driver's checkpoint does not support MIG.
    #[error("it runs on a MIG instance, which the driver cannot checkpoint; use --keep-context")]
    Mig,
    /// Nor does it support MPS.
    #[error(
        "it is a client of MPS, which the driver cannot checkpoint; use --keep-context, or run it without MPS"
    )]
    Mps,
    /// The driver's lock has returned `NOT_SUPPORTED`.
    #[error(
        "the driver will not lock it (CUDA_ERROR_NOT_SUPPORTED), as under an active CUPTI profiler such as \
         torch.profiler or Nsight Systems; stop the profiler, or use --keep-context"
    )]
    Profiler,
}

/// Fails for what only the driver can tell, and its checkpoint would break on. It must not be locked.
pub(crate) fn check_with_driver(memory: &Memory) -> Result<(), Obstacle> {
    let driver = memory.driver;
    for (_, device) in memory.contexts() {
        if driver.is_mig(device) {
            return Err(Obstacle::Mig);
        }
        if driver.attribute(device, DeviceAttribute::MPS_ENABLED).is_ok_and(|is_on| is_on != 0) {
            return Err(Obstacle::Mps);
        }
    }
    if memory.has_managed_variables() { Err(Obstacle::ManagedVariable) } else { Ok(()) }
}

/// Fails if the process cannot give up its memory, or with `checkpoint` its contexts too.
pub(crate) fn check(
    memory: &Memory,
    checkpoint: bool,
    ignore_rdma: bool,
    party: &[u32],
) -> Result<(), Obstacle> {
    if let Some(device) = (!ignore_rdma).then(open_rdma_device).flatten() {
        return Err(Obstacle::RdmaDevice(device));
    }
    if memory.has_graphics_resources() {
        return Err(Obstacle::Graphics);
    }
    let inventory = memory.inventory();
    let shared = match inventory.outsider {
        Some(pid) if party.contains(&pid) => Obstacle::SuspendedApart(pid),
        Some(pid) => Obstacle::Outsider(pid),
        None => Obstacle::Shared,
    };
    let obstacle = |reason| match reason {
        Reason::DmaBuf => Some(Obstacle::DmaBuf),
        Reason::Multicast => Some(Obstacle::Multicast),
        Reason::Fabric => Some(Obstacle::Fabric),
        Reason::Exported | Reason::Imported if checkpoint => Some(shared.clone()),
        Reason::Managed if checkpoint => Some(Obstacle::Managed),
        _ => None,
    };
    // One that `--keep-context` does not get round comes first.
    let obstacles = inventory.left.iter().filter_map(|left| obstacle(left.reason));
    obstacles
        .min_by_key(|found| [&shared, &Obstacle::Managed].contains(&found))
        .or((checkpoint && memory.has_imported_events()).then_some(Obstacle::ImportedEvent))
        .or((checkpoint && inventory.on_host.iter().any(|it| !it.moves))
            .then_some(Obstacle::HostHandle))
        .map_or_else(|| memory.borrowed_blocks().map(drop), Err)
}

/// Memory is registered with a NIC through these files, behind every hook.
fn open_rdma_device() -> Option<String> {
    let files = fs::read_dir("/proc/thread-self/fd")
        .ok()?
        .flatten()
        .filter_map(|fd| fs::read_link(fd.path()).ok());
    files
        .map(|file| file.to_string_lossy().into_owned())
        .find(|file| file.contains("/dev/infiniband/uverbs") || file.ends_with("/dev/gdrdrv"))
}
