//! Streams, events, captures and graphs.

use crate::{
    Out, code, ensure, put,
    queue::{Marker, Queue, Work},
    world::{CAPTURE_MODE, Capture, StreamState, World, world},
};
use gpuckpt_cuda::{Code, Context, CuResult, Event, Stream};
use std::{sync::Arc, thread};

const WRONG_THREAD: Code = code(908);

impl World {
    fn new_stream(&mut self, context: Context, blocking: bool) -> Stream {
        let stream = Stream(self.new_id());
        self.streams.insert(
            stream,
            StreamState { context, queue: Queue::new(context), blocking, capture: None },
        );
        stream
    }

    pub fn stream(&mut self, mut stream: Stream) -> Result<&mut StreamState, Code> {
        if stream <= Stream::PER_THREAD {
            let (context, _) = self.current()?;
            let thread = (stream == Stream::PER_THREAD).then(|| thread::current().id());
            let known =
                self.default_streams.iter().find(|known| (known.0, known.1) == (context, thread));
            stream = known.map(|known| known.2).unwrap_or_else(|| {
                let stream = self.new_stream(context, true);
                self.default_streams.push((context, thread, stream));
                stream
            });
        }
        self.streams.get_mut(&stream).ok_or(Code::INVALID_HANDLE)
    }

    /// Queues `work`, or adds it to the stream's capture.
    pub fn submit(&mut self, stream: Stream, work: Work) -> CuResult {
        let (context, _) = self.current()?;
        let state = self.stream(stream)?;
        if let Some(capture) = &mut state.capture {
            capture.work.push(work);
            return ensure(!capture.invalid, Code::STREAM_CAPTURE_INVALIDATED);
        }
        let (queue, blocking) = (state.queue.clone(), state.blocking);
        let before: Vec<Marker> = if stream <= Stream::LEGACY {
            let others =
                self.streams.values().filter(|other| other.context == context && other.blocking);
            others.map(|other| other.queue.marker()).collect()
        } else if blocking {
            vec![self.stream(Stream::LEGACY)?.queue.marker()]
        } else {
            Vec::new()
        };
        before
            .into_iter()
            .filter(|marker| !marker.is_reached())
            .for_each(|marker| queue.push(marker.into_work()));
        queue.push(work);
        Ok(())
    }
}

pub fn synchronize(stream: Stream) -> CuResult {
    let (context, marker) = {
        let mut world = world();
        let state = world.stream(stream)?;
        if let Some(capture) = &mut state.capture {
            capture.invalid = true;
            return Err(Code::STREAM_CAPTURE_UNSUPPORTED);
        }
        (state.context, state.queue.marker())
    };
    marker.wait();
    world().contexts.get(&context).and_then(|state| state.fault).map_or(Ok(()), Err)
}

/// The stream that a per-thread variant of a function means.
pub fn per_thread(stream: Stream) -> Stream {
    if stream == Stream::NULL { Stream::PER_THREAD } else { stream }
}

fn begin_capture(stream: Stream, mode: u32) -> CuResult {
    ensure(stream > Stream::LEGACY, Code::STREAM_CAPTURE_UNSUPPORTED)?;
    let mut world = world();
    let capture = &mut world.stream(stream)?.capture;
    ensure(capture.is_none(), Code::ILLEGAL_STATE)?;
    *capture =
        Some(Capture { mode, thread: thread::current().id(), work: Vec::new(), invalid: false });
    Ok(())
}

fn end_capture(stream: Stream, graph: Out<usize>) -> CuResult {
    let mut world = world();
    let capture = world.stream(stream)?.capture.take().ok_or(Code::ILLEGAL_STATE)?;
    ensure(capture.mode == 2 || capture.thread == thread::current().id(), WRONG_THREAD)?;
    ensure(!capture.invalid, Code::STREAM_CAPTURE_INVALIDATED)?;
    let id = world.new_id();
    world.graphs.insert(id, capture.work);
    put(graph, id)
}

fn event_marker(event: Event) -> Result<Option<Marker>, Code> {
    world().events.get(&event).cloned().ok_or(Code::INVALID_HANDLE)
}

api! {
    fn cuStreamCreate(stream: Out<Stream>, flags: u32) {
        let mut world = world();
        let (context, _) = world.current()?;
        put(stream, world.new_stream(context, flags == 0))
    }

    fn cuStreamDestroy_v2(stream: Stream) {
        let mut world = world();
        let state = world.streams.remove(&stream).ok_or(Code::INVALID_HANDLE)?;
        if !state.queue.marker().is_reached() {
            // Its work goes on, and the context still waits for it.
            let hidden = Stream(world.new_id());
            world.streams.insert(hidden, StreamState { capture: None, ..state });
        }
        Ok(())
    }

    fn cuStreamSynchronize(stream: Stream) {
        synchronize(stream)
    }

    fn cuStreamGetCtx(stream: Stream, context: Out<Context>) {
        put(context, world().stream(stream)?.context)
    }

    fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) {
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamQuery(stream: Stream) {
        ensure(world().stream(stream)?.queue.marker().is_reached(), Code::NOT_READY)
    }

    fn cuStreamWaitEvent(stream: Stream, event: Event, _flags: u32) {
        event_marker(event)?.map_or(Ok(()), |marker| world().submit(stream, marker.into_work()))
    }

    fn cuLaunchHostFunc(stream: Stream, function: extern "C" fn(usize), data: usize) {
        world().submit(stream, Arc::new(move || {
            function(data);
            Ok(())
        }))
    }

    fn cuEventCreate(event: Out<Event>, _flags: u32) {
        let mut world = world();
        world.current()?;
        let handle = Event(world.new_id());
        world.events.insert(handle, None);
        put(event, handle)
    }

    fn cuEventDestroy_v2(event: Event) {
        world().events.remove(&event).map(drop).ok_or(Code::INVALID_HANDLE)
    }

    fn cuEventRecord(event: Event, stream: Stream) {
        let mut world = world();
        let marker = world.stream(stream)?.queue.marker();
        *world.events.get_mut(&event).ok_or(Code::INVALID_HANDLE)? = Some(marker);
        Ok(())
    }

    fn cuCtxRecordEvent(context: Context, event: Event) {
        let (mut world, queue) = (world(), Queue::new(context));
        world.disturb_captures(|owner, _| owner == context)?;
        let pending = world.markers(context).into_iter().filter(|marker| !marker.is_reached());
        pending.for_each(|marker| queue.push(marker.into_work()));
        *world.events.get_mut(&event).ok_or(Code::INVALID_HANDLE)? = Some(queue.marker());
        Ok(())
    }

    fn cuEventQuery(event: Event) {
        world().check_capture_mode()?;
        ensure(event_marker(event)?.is_none_or(|marker| marker.is_reached()), Code::NOT_READY)
    }

    fn cuEventSynchronize(event: Event) {
        event_marker(event)?.inspect(Marker::wait);
        world().current().map(drop)
    }

    fn cuStreamBeginCapture_v2(stream: Stream, mode: u32) {
        begin_capture(stream, mode)
    }

    fn cuStreamBeginCapture_v2_ptsz(stream: Stream, mode: u32) {
        begin_capture(per_thread(stream), mode)
    }

    fn cuStreamEndCapture(stream: Stream, graph: Out<usize>) {
        end_capture(stream, graph)
    }

    fn cuStreamEndCapture_ptsz(stream: Stream, graph: Out<usize>) {
        end_capture(per_thread(stream), graph)
    }

    fn cuStreamIsCapturing(stream: Stream, status: Out<u32>) {
        put(status, world().stream(stream)?.capture.as_ref().map_or(0, |capture| 1 + u32::from(capture.invalid)))
    }

    fn cuGraphInstantiateWithFlags(executable: Out<usize>, graph: usize, _flags: u64) {
        ensure(world().graphs.contains_key(&graph), Code::INVALID_VALUE).and_then(|()| put(executable, graph))
    }

    fn cuGraphLaunch(executable: usize, stream: Stream) {
        let mut world = world();
        let work = world.graphs.get(&executable).ok_or(Code::INVALID_VALUE)?.clone();
        work.into_iter().try_for_each(|work| world.submit(stream, work))
    }
}
