//! Hands the pages of a KV cache from a prefill process to a decode process, which reads them in place.
//!
//! Some requests are cancelled in mid-transfer, and some time out. Blocks are few, so they go straight to
//! the next request, whose pages a late transfer would spoil. The decoder checks every page that it keeps.
//!
//! The program starts a copy of itself as the prefill. With `--gpu`, both caches are on GPU 0.

#![allow(unsafe_code, reason = "requests share one cache, which is wrapped as `Foreign` memory")]

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, ptr};

use futures::FutureExt;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::sync::Semaphore;
use ucx_comm::cudarc::driver::result::{memcpy_dtoh_sync, memcpy_htod_sync};
use ucx_comm::cudarc::driver::{CudaContext, CudaStream};
use ucx_comm::{Access, Context, Endpoint, ErrorKind, Foreign, Message, Pages, Ranges, Ticket};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PAGE: usize = 128 << 10;
const LAYERS: usize = 8;
/// A block is one page in each layer.
const BLOCKS: usize = 16;
const REQUESTS: usize = 60;

#[derive(Serialize, Deserialize)]
struct Request {
    id: usize,
    blocks: usize,
    /// How long the prefill keeps the pages for the decoder.
    ttl: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Done,
    Cancelled,
    TimedOut,
}

#[tokio::main]
async fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let result = match args[..] {
        [] | ["--gpu"] => decode(args.contains(&"--gpu")).await,
        ["--prefill", address] => prefill(address, false).await,
        ["--prefill", address, "--gpu"] => prefill(address, true).await,
        _ => Err(format!("unknown arguments {args:?}: pass --gpu, or nothing").into()),
    };
    result
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn decode(gpu: bool) -> Result<()> {
    let context = Context::builder().strict_channels(true).build()?;
    let cache = Cache::new(&context, gpu)?;
    let listener = context.listen("127.0.0.1:0").await?;
    let mut prefill = Command::new(env::current_exe()?)
        .args(["--prefill", &listener.local_addr().to_string()])
        .args(gpu.then_some("--gpu"))
        .kill_on_drop(true)
        .spawn()?;
    let peer = tokio::select! {
        biased;
        peer = listener.accept() => peer?,
        status = prefill.wait() => return Err(format!("the prefill left early: {}", status?).into()),
    };

    let outcomes = try_join_all((0..REQUESTS).map(|id| fetch(&peer, &cache, id))).await?;
    peer.close().await?;
    assert!(prefill.wait().await?.success());

    let [done, cancelled, timed_out] = [Outcome::Done, Outcome::Cancelled, Outcome::TimedOut]
        .map(|kind| outcomes.iter().filter(|&&outcome| outcome == kind).count());
    let uses = cache.uses.into_inner();
    println!("decode: {done} requests done, {cancelled} cancelled, {timed_out} timed out");
    println!("decode: {BLOCKS} blocks used {uses} times");
    assert!(done > 0 && cancelled > 0 && timed_out > 0 && uses > BLOCKS);
    Ok(())
}

/// The decoder's side of one request.
async fn fetch(peer: &Endpoint, cache: &Cache, id: usize) -> Result<Outcome> {
    let (cancel, late) = (id % 5 == 1, id % 5 == 3);
    let ttl = if late { Duration::from_millis(10) } else { Duration::from_secs(60) };
    let request = Request { id, blocks: 2 + id % 4, ttl };

    let pages = cache.take(request.blocks).await?;
    let mut channel = peer.open_channel_when_ready(&request).await?;
    let ticket: Ticket = channel.recv_message().await?.ok_or("no ticket came")?.header()?;
    if late {
        tokio::time::sleep(5 * ttl).await;
    }

    // The first layer comes by itself, so that work on it could start. Offsets into the grant run
    // through the request's pages end to end, wherever the prefill keeps them.
    let (first, rest) = pages.split_at(request.blocks);
    let split = first.len() * PAGE;
    let transfer = async {
        peer.get(&ticket, 0..split, Pages::new(cache.memory.clone(), first)?).await?;
        let rest = Pages::new(cache.memory.clone(), rest)?;
        let get = peer.get_with_note(&ticket, split..ticket.len(), rest, b"read");
        if cancel {
            // Start the get and drop it, as `select!` does when a client hangs up.
            get.now_or_never().transpose()?;
            return Ok(Outcome::Cancelled);
        }
        get.await?;
        Ok::<_, ucx_comm::Error>(Outcome::Done)
    };
    let outcome = match transfer.await {
        Err(error) if matches!(error.kind(), ErrorKind::Expired | ErrorKind::Revoked) => {
            Outcome::TimedOut
        }
        outcome => outcome?,
    };
    drop(channel); // Tells the prefill not to wait for a note.

    if outcome == Outcome::Done {
        for (index, &(offset, _)) in pages.iter().enumerate() {
            // SAFETY: the page is this request's, and its gets have returned.
            let page = unsafe { cache.read(offset)? };
            assert!(page == contents(id, index), "page {index} of request {id} is wrong");
        }
    }
    cache.give_back(&pages).await;
    Ok(outcome)
}

async fn prefill(address: &str, gpu: bool) -> Result<()> {
    let context = Context::builder().strict_channels(true).build()?;
    let cache = Cache::new(&context, gpu)?;
    let peer = context.connect(address).await?;
    try_join_all((0..REQUESTS).map(|_| offer(&context, &peer, &cache))).await?;
    peer.closed().await;

    let (uses, served) = (cache.uses.into_inner(), context.stats().served_bytes);
    println!("prefill: {BLOCKS} blocks used {uses} times, {served} bytes not read in place");
    assert!(uses > BLOCKS);
    Ok(())
}

/// The prefill's side of the next request.
async fn offer(context: &Context, peer: &Endpoint, cache: &Cache) -> Result<()> {
    let mut channel = peer.accept_channel().await?;
    let request: Request = channel.header()?;
    let pages = cache.take(request.blocks).await?;
    for (index, &(offset, _)) in pages.iter().enumerate() {
        // SAFETY: the page is this request's, and is not yet exposed.
        unsafe { cache.write(offset, &contents(request.id, index))? };
    }

    let exposed = Pages::new(cache.memory.clone(), pages.clone())?;
    let grant = context.expose(exposed, Access::Read)?.with_ttl(request.ttl);
    channel.send_message(Message::new(&grant.ticket())?).await?;
    channel.finish();
    tokio::select! {
        _ = grant.completed() => {}      // The pages have been read, or the time is up.
        _ = channel.recv_message() => {} // The decoder has given up, or died.
    }

    // Whichever it was, no get that succeeds can see what the next request writes.
    grant.revoke().await?;
    cache.give_back(&pages).await;
    Ok(())
}

/// Stands in for the model. No two pages are alike.
fn contents(request: usize, page: usize) -> Vec<u8> {
    ((request as u64 + 1) << 32 | page as u64).to_le_bytes().repeat(PAGE / 8)
}

/// `LAYERS` layers of `BLOCKS` pages each, in one allocation.
struct Cache {
    memory: Foreign,
    address: u64,
    /// `None` on the host.
    stream: Option<Arc<CudaStream>>,
    free: Mutex<Vec<usize>>,
    /// A permit for each free block.
    room: Semaphore,
    uses: AtomicUsize,
}

impl Cache {
    fn new(context: &Context, gpu: bool) -> Result<Self> {
        let len = LAYERS * BLOCKS * PAGE;
        let (address, memory, stream) = if gpu {
            let buffer = context.device_pool()?.alloc(len)?;
            let (address, ordinal) = (buffer.as_ptr(), buffer.ordinal());
            // SAFETY: `buffer` owns the memory. A block has one request at a time, and is not
            // given to the next while a transfer can touch it.
            let memory = unsafe { Foreign::device(address, len, ordinal, buffer)? };
            (address, memory, Some(CudaContext::new(ordinal)?.default_stream()))
        } else {
            let mut buffer = vec![0; len];
            let start = buffer.as_mut_ptr();
            // SAFETY: as above, and moving a `Vec` does not move its heap memory.
            (start as u64, unsafe { Foreign::host(start, len, buffer) }, None)
        };
        memory.register(context)?;
        let (free, room) = (Mutex::new((0..BLOCKS).collect()), Semaphore::new(BLOCKS));
        Ok(Self { memory, address, stream, free, room, uses: AtomicUsize::new(0) })
    }

    /// Waits for `count` blocks, and lists their pages layer by layer, as (offset, length).
    async fn take(&self, count: usize) -> Result<Arc<[(usize, usize)]>> {
        self.room.acquire_many(count.try_into()?).await?.forget();
        self.uses.fetch_add(count, Relaxed);
        let mut free = self.free.lock().unwrap();
        let first_layer: Ranges = (0..count).map(|_| (free.pop().unwrap() * PAGE, PAGE)).collect();
        Ok(first_layer.repeat(LAYERS, BLOCKS * PAGE).into())
    }

    async fn give_back(&self, pages: &[(usize, usize)]) {
        // A get that was dropped may still be writing to them.
        self.memory.ranges_released(pages.iter().copied()).await;
        let first_layer = &pages[..pages.len() / LAYERS];
        self.free.lock().unwrap().extend(first_layer.iter().map(|(offset, _)| offset / PAGE));
        self.room.add_permits(first_layer.len());
    }

    /// # Safety
    ///
    /// `page` fits in the cache at `offset`, and nothing else is using those bytes.
    unsafe fn write(&self, offset: usize, page: &[u8]) -> Result<()> {
        let address = self.address + offset as u64;
        if let Some(stream) = &self.stream {
            stream.context().bind_to_thread()?;
            // SAFETY: the caller vouches for the range.
            unsafe { memcpy_htod_sync(address, page)? };
            // That call may return before the data is on the GPU.
            stream.synchronize()?;
        } else {
            // SAFETY: as above.
            unsafe { ptr::copy_nonoverlapping(page.as_ptr(), address as *mut u8, page.len()) };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// A page starts at `offset`, and nothing is writing to it.
    unsafe fn read(&self, offset: usize) -> Result<Vec<u8>> {
        let (address, mut page) = (self.address + offset as u64, vec![0u8; PAGE]);
        if let Some(stream) = &self.stream {
            stream.context().bind_to_thread()?;
            // SAFETY: the caller vouches for the range.
            unsafe { memcpy_dtoh_sync(&mut page, address)? };
        } else {
            // SAFETY: as above.
            unsafe { ptr::copy_nonoverlapping(address as *const u8, page.as_mut_ptr(), PAGE) };
        }
        Ok(page)
    }
}
