//! The kernels and their scratch space on one device, for one cycle.

use crate::TransferError;
use gpuckpt_codec::{Compiled, Finding, Job, KEY_OVERHANG, Kernels};
use gpuckpt_cuda::{Address, CallError, Context, Driver, Scratch, Stream};
use gpuckpt_image::{Index, Tile};

/// Where the misfit word and the key are in the scratch space. The findings follow.
const MISFIT: usize = 0;
const KEY: usize = 256;

/// Every method needs its context to be current.
pub(crate) struct Surveyor {
    driver: &'static Driver,
    pub kernels: Kernels,
    scratch: Scratch,
    findings: Address,
}

impl Surveyor {
    /// Also uses what a resume will: the decoder, and the driver's memset.
    pub fn new(
        driver: &'static Driver,
        context: Context,
        code: &Compiled,
        index: &Index,
        key: &[u8],
    ) -> Result<Self, CallError> {
        let key = &key[..index.tile_size + KEY_OVERHANG];
        let kernels = Kernels::load(driver, context, code, index.tile_size)?;
        let len = KEY + key.len() + index.tiles.len() * size_of::<Finding>();
        let scratch = Scratch::new(driver, context, len)?;
        driver.cuMemsetD32Async(scratch.at(MISFIT), 0, 1, Stream::LEGACY)?;
        driver.write(scratch.at(KEY), key)?;
        Ok(Self { driver, kernels, findings: scratch.at(KEY + key.len()), scratch })
    }

    /// What is in each of these tiles of the index now.
    pub fn survey<'a>(
        &self,
        tiles: impl Iterator<Item = &'a Tile>,
    ) -> Result<Vec<Finding>, CallError> {
        let jobs = Vec::from_iter(tiles.map(|tile| Job { tile: tile.address, ..Job::default() }));
        self.kernels.survey(&jobs, self.findings, self.scratch.at(KEY))?;
        let mut findings = vec![Finding::default(); jobs.len()];
        self.driver.read(bytemuck::cast_slice_mut(&mut findings), self.findings)?;
        Ok(findings)
    }

    /// Fails unless each tile has the digest that `index` gives it.
    pub fn verify(&self, index: &Index) -> Result<(), TransferError> {
        let now = index.tiles.iter().zip(self.survey(index.tiles.iter())?);
        let mut wrong = now.filter(|(tile, now)| tile.digest != Some(now.digest));
        let Some((first, _)) = wrong.next() else { return Ok(()) };
        Err(TransferError::Differs { address: first.address, tiles: 1 + wrong.count() })
    }

    pub fn encode(&self, jobs: &[Job], output: Address, stream: Stream) -> Result<(), CallError> {
        self.kernels.encode(jobs, output, self.scratch.at(MISFIT), stream)
    }

    /// Whether every code so far has had the length that the survey found.
    pub fn codes_fit(&self) -> Result<bool, CallError> {
        let mut misfit = [0; 4];
        self.driver.read(&mut misfit, self.scratch.at(MISFIT)).map(|()| misfit == [0; 4])
    }
}
