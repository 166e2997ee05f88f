//! Catches the application's driver calls, and holds them at the gate while its memory is away.

pub(crate) mod deepbind;
pub(crate) mod gate;
pub(crate) mod host_faults;
pub(crate) mod host_maps;
pub(crate) mod libcuda;
pub(crate) mod loaded_objects;
pub(crate) mod lookup;
pub(crate) mod per_thread;
pub(crate) mod polling;
pub(crate) mod trampoline;
