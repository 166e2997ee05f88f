//! Mappings of physical memory, and the reservations that hold them.

use crate::{Access, CallError, Driver, MemHandle, Resource, Span};

/// One mapping of physical memory.
#[derive(Clone, Debug)]
pub struct View {
    /// Its addresses.
    pub span: Span,
    /// Where it starts in the memory.
    pub offset: usize,
    /// Who may touch which part.
    pub access: Vec<(Span, Access)>,
}

impl View {
    /// A mapping from the memory's start, with the same access throughout.
    pub fn uniform(span: Span, access: impl IntoIterator<Item = Access>) -> Self {
        Self { span, offset: 0, access: access.into_iter().map(|access| (span, access)).collect() }
    }

    /// Maps `handle`, or leaves the range as it was.
    pub fn map(&self, driver: &Driver, handle: MemHandle) -> Result<(), CallError> {
        let Span { address, len } = self.span;
        driver.cuMemMap(address, len, self.offset, handle, 0)?;
        let granted =
            self.access.iter().try_for_each(|&(span, access)| driver.set_access(span, &[access]));
        granted.inspect_err(|_| _ = driver.give_back(Resource::Mapping(self.span)))
    }
}

/// Reserves addresses for `fill`, and gives them back if it fails.
pub fn with_reservation<T>(
    driver: &Driver,
    len: usize,
    fill: impl FnOnce(Span) -> Result<T, CallError>,
) -> Result<T, CallError> {
    let span = driver.reserve(len)?;
    fill(span).inspect_err(|_| _ = driver.give_back(Resource::Addresses(span)))
}

/// Unmaps a range, and gives its addresses back.
pub fn unmap_for_good(driver: &Driver, span: Span) -> Result<(), CallError> {
    let unmapped = driver.give_back(Resource::Mapping(span));
    unmapped.and(driver.give_back(Resource::Addresses(span)))
}
