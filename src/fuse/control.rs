//! The channel from `status`, `sync` and `unmount` to a daemon: lines of JSON on an abstract
//! socket.
//!
//! The socket is named after the mount's device, so it is found without touching the mount. Each
//! side checks the other's user, and the name ends unpredictably so that nobody can take it first.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use parking_lot::RwLock;
use rustix::net::sockopt::socket_peercred;
use serde::{Deserialize, Serialize};

use super::mount::Shared;
use super::table::Mounted;
use crate::error::{IoContext, Result, error, fail};
use crate::tree::Status;

const PROGRESS_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Status,
    Sync,
    Unmount,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Reply {
    pub(crate) status: Status,
    /// What went wrong, if anything. Absent while the work goes on.
    pub(crate) failures: Option<Vec<String>>,
}

fn prefix(mounted: &Mounted) -> String {
    format!("slicefs/{}/", mounted.device)
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes())
}

pub(super) struct Server {
    listener: Arc<UnixListener>,
    /// Held shared by each request that is being answered.
    answering: Arc<RwLock<()>>,
}

impl Server {
    pub(super) fn start(mounted: &Mounted, shared: Arc<Shared>) -> Result<Self> {
        let name = format!(
            "{}{:024}",
            prefix(mounted),
            SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_nanos()
        );
        let listener = SocketAddr::from_abstract_name(name)
            .and_then(|address| UnixListener::bind_addr(&address));
        let server = Self {
            listener: Arc::new(listener.at("the control socket")?),
            answering: Arc::default(),
        };
        let (listener, answering) = (server.listener.clone(), server.answering.clone());
        let accept = move || {
            for stream in listener.incoming() {
                match stream {
                    Ok(stream) if is_trusted(&stream, rustix::process::geteuid().as_raw()) => {
                        let (shared, answering) = (shared.clone(), answering.clone());
                        let _ = std::thread::Builder::new()
                            .spawn(move || answer(&stream, &shared, &answering));
                    }
                    Ok(_) => {}
                    Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => break,
                    Err(_) => std::thread::sleep(PROGRESS_EVERY),
                }
            }
        };
        std::thread::Builder::new()
            .name("control".into())
            .spawn(accept)
            .at("a new thread")?;
        Ok(server)
    }

    /// Waits until every request has its answer.
    pub(super) fn stop(&self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        drop(self.answering.write());
    }
}

fn is_trusted(stream: &UnixStream, owner: u32) -> bool {
    socket_peercred(stream).is_ok_and(|peer| peer.uid.is_root() || peer.uid.as_raw() == owner)
}

fn answer(stream: &UnixStream, shared: &Shared, answering: &RwLock<()>) -> io::Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    stream.set_write_timeout(Some(Duration::from_secs(10)))?;
    let mut line = String::new();
    BufReader::new(stream.take(1024)).read_line(&mut line)?;
    let request = serde_json::from_str(&line)?;
    let _answering = answering.read();
    // The request is for a dead mount that has our device now, and must not get our answer.
    if shared.has_lost_its_device() {
        return Ok(());
    }
    let (done, is_done) = mpsc::channel::<()>();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(move || send_progress(stream, shared, &is_done));
        // Dropped when the request has its outcome, which ends the progress.
        let _done = done;
        match request {
            Request::Status => Ok(Vec::new()),
            Request::Sync => shared.tree.sync().map(|()| Vec::new()),
            Request::Unmount => shared.unmount().map(<[String]>::to_vec),
        }
    });
    let failures = Some(outcome.unwrap_or_else(|error| vec![error.to_string()]));
    send(
        stream,
        &Reply {
            status: shared.tree.status(),
            failures,
        },
    )
}

fn send_progress(stream: &UnixStream, shared: &Shared, is_done: &mpsc::Receiver<()>) {
    while is_done.recv_timeout(PROGRESS_EVERY) == Err(mpsc::RecvTimeoutError::Timeout) {
        let progress = Reply {
            status: shared.tree.status(),
            failures: None,
        };
        if send(stream, &progress).is_err() {
            return;
        }
    }
}

fn connect(mounted: &Mounted) -> Option<UnixStream> {
    // The kernel's list skips a socket if another one closes while it is being read.
    (0..3).find_map(|_| connect_to_newest(mounted))
}

fn connect_to_newest(mounted: &Mounted) -> Option<UnixStream> {
    let sockets = std::fs::read("/proc/net/unix").ok()?;
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets
        .lines()
        .filter_map(|line| Some(line.split_once(" @")?.1));
    let mut names: Vec<&str> = names
        .filter(|name| name.starts_with(&prefix(mounted)))
        .collect();
    // A daemon that is still publishing may have had the same device before.
    names.sort_unstable();
    let connect =
        |name: &&str| UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).ok()?).ok();
    names
        .iter()
        .rev()
        .filter_map(connect)
        .find(|stream| is_trusted(stream, mounted.owner))
}

/// Whether the kernel has lost the mount's daemon.
pub(crate) fn is_dead(mounted: &Mounted) -> bool {
    matches!(
        rustix::fs::statfs(&mounted.path),
        Err(rustix::io::Errno::NOTCONN | rustix::io::Errno::CONNABORTED)
    )
}

/// Sends a request and waits for its end, passing the daemon's status to `progress` meanwhile.
pub(crate) fn ask(
    mounted: &Mounted,
    request: Request,
    progress: &mut dyn FnMut(&Status),
) -> Result<Reply> {
    let path = mounted.path.display();
    let user = rustix::process::geteuid();
    if !user.is_root() && user.as_raw() != mounted.owner {
        fail!(
            Denied,
            "{path}: user {} mounted this; run the command as that user",
            mounted.owner
        );
    }
    let died = || {
        error!(
            Io,
            "{path}: its daemon has died; mount it again with --rw, or run `slicefs recover` \
             with the same --state-dir, to publish what it left"
        )
    };
    let Some(stream) = connect(mounted) else {
        return Err(if is_dead(mounted) {
            died()
        } else {
            error!(
                Io,
                "{path}: its daemon cannot be reached; run this where it was mounted"
            )
        });
    };
    send(&stream, &request).map_err(|_| died())?;
    for line in BufReader::new(&stream).lines().map_while(io::Result::ok) {
        let reply: Reply = serde_json::from_str(&line).at(&path)?;
        if reply.failures.is_some() {
            return Ok(reply);
        }
        progress(&reply.status);
    }
    Err(died())
}
