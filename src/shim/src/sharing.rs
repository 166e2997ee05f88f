//! Carries legacy IPC between preloaded processes, over their control sockets.

use crate::{gate, runtime::Runtime};
use gpuckpt_control::{Answer, Client, ClientError, Failure, Reply, Request, Shared, Target};
use gpuckpt_cuda::{Address, Code};
use gpuckpt_engine::{Export, Import, Lease, Shareable};

/// In the owner: a process that has opened one of its allocations.
struct Borrower(Target);

impl Lease for Borrower {
    fn pid(&self) -> u32 {
        self.0.0
    }

    fn is_held(&self) -> bool {
        self.0.is_alive()
    }
}

/// In the borrower: an allocation that it has open.
struct Borrowed(Shareable);

impl Lease for Borrowed {
    fn pid(&self) -> u32 {
        self.0.pid
    }

    fn is_held(&self) -> bool {
        true
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let Shareable { pid, address, id } = self.0;
        // An owner that has ended needs no telling.
        let _ = Client::new(pid).command(Request::Unshare { address, id }, || ());
    }
}

/// Asks the owner for an allocation. That waits while the owner is suspended.
pub fn borrow(shareable: Shareable) -> Result<Import, Code> {
    let Shareable { pid, address, id } = shareable;
    match Client::new(pid).share(address, id) {
        Ok((Shared { size, mapped_bytes }, descriptor)) => {
            Ok((Export { descriptor, size, mapped: mapped_bytes }, Box::new(Borrowed(shareable))))
        }
        Err(ClientError::Failed(_)) => Err(Code::INVALID_HANDLE),
        Err(error) => {
            tracing::warn!(
                "cannot open an IPC handle of process {pid}: {error}. Or start that process with GPUCKPT_REMAP=0"
            );
            Err(Code::INVALID_HANDLE)
        }
    }
}

/// The owner's side of [`borrow`].
pub fn lend(runtime: &Runtime, address: Address, id: u64, borrower: u32) -> Answer {
    match gate::inside(|| runtime.memory.lend(address, id, Box::new(Borrower(Target(borrower))))) {
        Ok(Export { descriptor, size, mapped }) => Answer {
            reply: Reply::Shared(Shared { size, mapped_bytes: mapped }),
            descriptor: Some(descriptor),
        },
        Err(code) => {
            Reply::Error(Failure::refusal(format!("the memory cannot be shared: {code}"))).into()
        }
    }
}
