//! A cycle's dealings with the keeper, over all of its devices.

use crate::{
    Spare,
    saved::{footprint::Footprint, incoming::end_all, saved_device::SavedDevice},
};
use gpuckpt_cuda::{Device, GpuPair};
use gpuckpt_transfer::{Delivery, Keeper};
use std::collections::BTreeMap;

type Devices = BTreeMap<Device, SavedDevice>;

#[derive(Default)]
pub(crate) struct KeeperUploads {
    /// The keeper, if this cycle may upload through it.
    pub client: Option<&'static dyn Keeper>,
    /// What came of asking the keeper, as of the latest command that did.
    pub answer: Option<Result<(), String>>,
    /// The uploads of the last cycle, whose memory the keeper may still be letting go of.
    earlier: Vec<Box<dyn Delivery>>,
}

impl KeeperUploads {
    /// Shows the keeper the image of released memory.
    pub fn offer(&self, devices: &mut Devices, footprint: &Footprint) {
        let Some(keeper) = self.client else { return };
        for (&device, saved) in devices {
            saved.offer(keeper, footprint.restore_bytes(device, saved.missing_bytes()));
        }
    }

    /// Takes over the uploads that the keeper has begun ahead of the process. Returns the free memory
    /// of the devices that it sees.
    pub fn look_ahead(&self, devices: &mut Devices) -> BTreeMap<Device, u64> {
        let free = |(&device, saved): (_, &mut SavedDevice)| {
            Some((device, saved.look_ahead(self.client?)?))
        };
        devices.iter_mut().filter_map(free).collect()
    }

    /// Has the keeper begin on what fits in the spare room. This makes no driver call.
    pub fn request(&self, devices: &mut Devices, device_map: &[GpuPair], spare: &Spare) {
        let Some(keeper) = self.client else { return };
        for saved in devices.values_mut() {
            let gpu = saved.gpu.moved_by(device_map);
            saved.request_upload(keeper, gpu, spare.on(gpu), false);
        }
    }

    /// Ends a command's uploads.
    pub fn end_command(&mut self, devices: &mut Devices) {
        devices.values_mut().for_each(SavedDevice::end_uploads);
        self.note_answer(devices);
    }

    /// Takes the finished uploads over, so that the resume need not wait for the keeper to let go.
    pub fn end_cycle(&mut self, devices: &mut Devices) {
        self.note_answer(devices);
        self.earlier.extend(devices.values_mut().flat_map(|saved| saved.delivered.drain(..)));
    }

    /// Waits until the keeper holds none of the memory of the last cycle.
    pub fn end_earlier_uploads(&mut self) {
        end_all(self.earlier.drain(..));
    }

    fn note_answer(&mut self, devices: &mut Devices) {
        let answers = devices.values_mut().filter_map(|saved| saved.keepers_answer.take());
        self.answer = answers.reduce(Result::and).or(self.answer.take());
    }
}
