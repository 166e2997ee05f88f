//! Managed memory, which is only noted: the driver's checkpoint does not support it.

use super::{LeftToDriver, Memory, Reason};
use gpuckpt_cuda::Address;

impl Memory {
    /// Notes memory from `cuMemAllocManaged`.
    pub fn allocated_managed(&self, address: Address, size: usize) {
        if let Ok((context, device)) = self.driver.current() {
            self.note_drivers(
                address,
                LeftToDriver { size, device, reason: Reason::Managed },
                Some(context),
            );
        }
    }

    /// Notes a variable of a module that the application has looked up. The CUDA runtime looks each
    /// `__managed__` one up when it loads the module.
    pub fn variable_found(&self, address: Address) {
        if self.driver.is_managed(address) {
            self.managed_variables.lock().insert(address);
        }
    }

    /// Whether a module that has such a variable is still loaded.
    pub(crate) fn has_managed_variables(&self) -> bool {
        self.managed_variables.lock().iter().any(|&address| self.driver.is_managed(address))
    }
}
