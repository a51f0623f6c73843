//! The baseline: the sockets that timely makes for itself, but on ports that the kernel chooses.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use anyhow::{Context, Result};
use ucx_comm::{Group, Message};

/// The sockets by rank, with `None` for our own. Every rank calls this.
pub async fn connect(group: &Group) -> Result<Vec<Option<TcpStream>>> {
    let (rank, size) = (group.rank(), group.size());
    let listener = TcpListener::bind((group.peer((rank + 1) % size).await?.local_addr().ip(), 0))?;
    let addresses = group.all_gather(Message::new(&listener.local_addr()?)?).await?;

    let mut sockets: Vec<_> = (0..size).map(|_| None).collect();
    for (socket, address) in sockets.iter_mut().zip(&addresses[..rank]) {
        let socket = socket.insert(TcpStream::connect(address.header::<SocketAddr>()?)?);
        socket.write_all(&(rank as u64).to_le_bytes())?;
    }
    for _ in rank + 1..size {
        let (mut socket, mut caller) = (listener.accept()?.0, [0; 8]);
        socket.read_exact(&mut caller)?;
        let place = sockets.get_mut(u64::from_le_bytes(caller) as usize);
        *place.context("a stranger connected in place of a rank")? = Some(socket);
    }
    sockets.iter().flatten().try_for_each(|socket| socket.set_nodelay(true))?;
    Ok(sockets)
}
