//! One physical allocation and its mappings: the unit that leaves the GPU and is made again.

use gpuckpt_cuda::{
    Access, AllocationProp, CallError, Context, Device, Driver, HANDLE_TYPE_DESCRIPTOR, Location,
    MemHandle, Resource, Span, Stream, View, unmap_for_good, with_reservation,
};
use gpuckpt_transfer::Shape;
use parking_lot::Mutex;
use std::{os::fd::BorrowedFd, sync::Arc};

/// `CU_MEM_CREATE_USAGE_TILE_POOL`.
const USAGE_TILE_POOL: u16 = 1;

/// Where the driver's handle of a block is kept, while there is one.
pub(crate) type HandleCell = Arc<Mutex<Option<MemHandle>>>;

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
    /// That of its allocation or handle. A pool's blocks share 0.
    pub id: u64,
    /// Whether another process has it, or may ask for it at any time.
    pub is_shared: bool,
    /// Whether the keeper has made the memory.
    pub is_foreign: bool,
    /// Whether it has the bytes that the image has: it has stayed on the GPU, or is back.
    pub is_filled: bool,
}

impl Block {
    /// Describes memory that exists, and that only its one mapping keeps alive.
    pub fn mapped_once(prop: AllocationProp, view: View) -> Self {
        Self {
            handle: None,
            ..Self::behind(HandleCell::default(), prop, view.span.len, vec![view])
        }
    }

    /// Describes memory that exists behind a handle, with any number of mappings.
    pub fn behind(handle: HandleCell, prop: AllocationProp, size: usize, views: Vec<View>) -> Self {
        Self {
            prop,
            size,
            mapped: views.len(),
            views,
            handle: Some(handle),
            own_window: false,
            id: 0,
            is_shared: false,
            is_foreign: false,
            is_filled: false,
        }
    }

    pub fn named(self, id: u64, is_shared: bool) -> Self {
        Self { id, is_shared, ..self }
    }

    /// Puts new memory behind a reserved range, or leaves it as it was.
    pub fn create(driver: &Driver, prop: AllocationProp, view: View) -> Result<(), CallError> {
        let mut block = Self { mapped: 0, ..Self::mapped_once(prop, view) };
        block.restore(driver).inspect_err(|_| block.abandon(driver))
    }

    /// Gives the memory back for good: now, or else with the driver's leftovers.
    pub fn abandon(&mut self, driver: &Driver) {
        let views = self.views[..std::mem::take(&mut self.mapped)].iter();
        let handle = self.handle.as_ref().and_then(|cell| cell.lock().take());
        for resource in
            views.map(|view| Resource::Mapping(view.span)).chain(handle.map(Resource::Handle))
        {
            let _ = driver.give_back(resource);
        }
    }

    /// The driver's handle, or null if there is none.
    pub fn handle(&self) -> MemHandle {
        self.handle.as_ref().and_then(|cell| *cell.lock()).unwrap_or_default()
    }

    pub fn is_released(&self) -> bool {
        self.mapped == 0 && self.handle() == MemHandle::default()
    }

    /// Whether imported memory can stand in for it.
    pub fn suits_the_keeper(&self) -> bool {
        let AllocationProp { handle_types, compression, usage, .. } = self.prop;
        let is_special = handle_types & !HANDLE_TYPE_DESCRIPTOR != 0
            || compression != 0
            || usage & USAGE_TILE_POOL != 0;
        !self.is_shared && !is_special
    }

    pub fn shape(&self) -> Shape {
        let (Span { address, len }, AllocationProp { rdma_capable, usage, .. }) =
            (self.window(), self.prop);
        Shape { address, len, rdma_capable, usage }
    }

    pub fn device(&self) -> Device {
        Device(self.prop.location.id)
    }

    pub fn location(&self) -> Location {
        self.prop.location
    }

    pub fn size(&self) -> usize {
        self.size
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
        let handle = self.handle();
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

    /// Ends the mappings. Memory that has a handle stays.
    pub fn unmap(&mut self, driver: &Driver) -> Result<(), CallError> {
        while let Some(view) = self.views[..self.mapped].last() {
            driver.cuMemUnmap(view.span.address, view.span.len)?;
            self.mapped -= 1;
        }
        Ok(())
    }

    /// Puts new memory behind the handle of a block that is released, and maps nothing.
    pub fn create_handle(&self, driver: &Driver) -> Result<(), CallError> {
        if let Some(mut handle) = self.handle.as_ref().map(|cell| cell.lock())
            && handle.is_none()
        {
            *handle = Some(driver.create(self.size, &self.prop)?);
        }
        Ok(())
    }

    /// Gives the memory back, and keeps the addresses. After a failure it can be called again.
    pub fn release(&mut self, driver: &Driver) -> Result<(), CallError> {
        self.unmap(driver)?;
        if let Some(cell) = &self.handle {
            let mut handle = cell.lock();
            handle.map_or(Ok(()), |handle| driver.cuMemRelease(handle))?;
            *handle = None;
        }
        self.is_foreign = false;
        Ok(())
    }

    /// Puts the keeper's memory behind a block that is released.
    pub fn import(&mut self, driver: &Driver, memory: BorrowedFd) -> Result<(), CallError> {
        self.is_foreign = true;
        self.restore_from(driver, || driver.import(memory))
    }

    /// Copies a block that nothing uses into new memory, and returns where that is mapped. `context` is
    /// current, and the block's window is open.
    pub fn copy_to_new_memory(&self, driver: &Driver, context: Context) -> Result<Span, CallError> {
        let (prop, access) = (self.prop, Access::read_write(self.device()));
        let new = with_reservation(driver, self.size, |span| {
            Self::create(driver, prop, View::uniform(span, [access])).map(|()| span)
        })?;
        let (to, from) = ((new.address, context), (self.window().address, context));
        let queued = driver.copy_peer(to, from, new.len, Stream::LEGACY);
        let copied = driver.finish(Stream::LEGACY).and(queued);
        copied.map(|()| new).inspect_err(|_| _ = unmap_for_good(driver, new))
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
            return Ok(mapped.and(driver.give_back(Resource::Handle(handle)))?);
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
