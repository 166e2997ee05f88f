//! One physical allocation and its mappings: the unit that leaves the GPU and is made again.

use gpuckpt_cuda::{Access, AllocationProp, CallError, Device, Driver, MemHandle, Span, insist};
use parking_lot::Mutex;
use std::sync::Arc;

/// Where the driver's handle of a block is kept, while there is one.
pub(crate) type HandleCell = Arc<Mutex<Option<MemHandle>>>;

/// One mapping of a block.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub span: Span,
    /// Where it starts in the block.
    pub offset: usize,
    /// Who may touch which part.
    pub access: Vec<(Span, Access)>,
}

impl View {
    /// A mapping from the block's start, with the same access throughout.
    pub fn uniform(span: Span, access: impl IntoIterator<Item = Access>) -> Self {
        Self { span, offset: 0, access: access.into_iter().map(|access| (span, access)).collect() }
    }

    /// Maps `handle`, or leaves the range as it was.
    pub fn map(&self, driver: &Driver, handle: MemHandle) -> Result<(), CallError> {
        let Span { address, len } = self.span;
        driver.cuMemMap(address, len, self.offset, handle, 0)?;
        let granted =
            self.access.iter().try_for_each(|&(span, access)| driver.set_access(span, &[access]));
        granted.inspect_err(|_| _ = driver.cuMemUnmap(address, len))
    }
}

pub(crate) struct Block {
    prop: AllocationProp,
    size: usize,
    /// Once there is a window, it is the first.
    views: Vec<View>,
    /// How many of the views, from the first, are mapped.
    mapped: usize,
    /// Set where the application has a handle, which must outlive the mappings.
    handle: Option<HandleCell>,
    /// Whether the window is one that only the copies use.
    own_window: bool,
}

impl Block {
    /// Describes memory that exists, and that only its one mapping keeps alive.
    pub fn mapped_once(prop: AllocationProp, view: View) -> Self {
        Self {
            prop,
            size: view.span.len,
            views: vec![view],
            mapped: 1,
            handle: None,
            own_window: false,
        }
    }

    /// Describes memory that exists behind a handle, with any number of mappings.
    pub fn behind(handle: HandleCell, prop: AllocationProp, size: usize, views: Vec<View>) -> Self {
        Self { prop, size, mapped: views.len(), views, handle: Some(handle), own_window: false }
    }

    /// Puts new memory behind a reserved range, or leaves it as it was.
    pub fn create(driver: &Driver, prop: AllocationProp, view: View) -> Result<(), CallError> {
        let mut block = Self { mapped: 0, ..Self::mapped_once(prop, view) };
        block.restore(driver).inspect_err(|_| _ = block.release(driver))
    }

    pub fn device(&self) -> Device {
        Device(self.prop.location.id)
    }

    /// Where its own device can read and write all of it, after [`Self::open_window`].
    pub fn window(&self) -> Span {
        self.views[0].span
    }

    /// Chooses a mapping for the copies, or makes one for memory that is unmapped or read-only.
    pub fn open_window(&mut self, driver: &Driver) -> Result<(), CallError> {
        let access = Access::read_write(self.device());
        let serves =
            |view: &View| view.span.len == self.size && view.access.contains(&(view.span, access));
        if let Some(index) = self.views.iter().position(serves) {
            self.views.swap(0, index);
            return Ok(());
        }
        let handle = self.handle.as_ref().and_then(|cell| *cell.lock()).unwrap_or_default();
        let view = with_reservation(driver, self.size, |span| {
            let view = View::uniform(span, [access]);
            view.map(driver, handle).map(|()| view)
        })?;
        self.views.insert(0, view);
        self.mapped += 1;
        self.own_window = true;
        Ok(())
    }

    /// Ends the cycle of a block that is on the GPU.
    pub fn close_window(self, driver: &Driver) -> Result<(), CallError> {
        if self.own_window { unmap_for_good(driver, self.window()) } else { Ok(()) }
    }

    /// Gives the memory back, and keeps the addresses. After a failure it can be called again.
    pub fn release(&mut self, driver: &Driver) -> Result<(), CallError> {
        while let Some(view) = self.views[..self.mapped].last() {
            driver.cuMemUnmap(view.span.address, view.span.len)?;
            self.mapped -= 1;
        }
        let Some(cell) = &self.handle else { return Ok(()) };
        let mut handle = cell.lock();
        handle.map_or(Ok(()), |handle| driver.cuMemRelease(handle))?;
        *handle = None;
        Ok(())
    }

    /// Makes whatever is missing of the memory and its mappings, with any contents.
    pub fn restore(&mut self, driver: &Driver) -> Result<(), CallError> {
        let (size, prop) = (self.size, self.prop);
        self.restore_from(driver, || driver.create(size, &prop))
    }

    /// The same, with the memory that `obtain` gives.
    pub fn restore_from<E: From<CallError>>(
        &mut self,
        driver: &Driver,
        obtain: impl FnOnce() -> Result<MemHandle, E>,
    ) -> Result<(), E> {
        let Some(cell) = &self.handle else {
            if self.mapped > 0 {
                return Ok(());
            }
            let handle = obtain()?;
            let mapped = self.views[0].map(driver, handle).map(|()| self.mapped = 1);
            return Ok(mapped.and(insist(|| driver.cuMemRelease(handle)))?);
        };
        let mut cell = cell.lock();
        let handle = cell.map_or_else(obtain, Ok)?;
        *cell = Some(handle);
        for view in &self.views[self.mapped..] {
            view.map(driver, handle)?;
            self.mapped += 1;
        }
        Ok(())
    }
}

/// Reserves addresses for `fill`, and gives them back if it fails.
pub(crate) fn with_reservation<T>(
    driver: &Driver,
    len: usize,
    fill: impl FnOnce(Span) -> Result<T, CallError>,
) -> Result<T, CallError> {
    let span = driver.reserve(len)?;
    fill(span).inspect_err(|_| _ = driver.cuMemAddressFree(span.address, span.len))
}

/// Unmaps a range, and gives its addresses back.
pub(crate) fn unmap_for_good(driver: &Driver, span: Span) -> Result<(), CallError> {
    insist(|| driver.cuMemUnmap(span.address, span.len))?;
    insist(|| driver.cuMemAddressFree(span.address, span.len))
}
