use super::{Error, Result, Value};
use crate::{Address, Context, Endpoint, ErrorKind};

/// A connection that has completed Dask's handshake.
///
/// Dask matches a reply to its request by order alone, so a comm serves one exchange at a time.
/// Open several for concurrency, as Dask does.
#[derive(Debug)]
pub struct Comm {
    endpoint: Endpoint,
    /// Set for the length of an exchange, and left set by one that is dropped.
    mid_exchange: bool,
}

impl Comm {
    /// Connects to a scheduler, worker or other Dask server, at an address such as
    /// `ucx://10.0.0.1:8786`.
    ///
    /// # Errors
    ///
    /// Those of [`Context::connect`] and [`Comm::handshake`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the connection.
    pub async fn connect(context: &Context, address: &str) -> Result<Self> {
        let address = address.parse::<Address>()?;
        Self::handshake(context.connect(address).await?).await
    }

    /// Exchanges Dask's greetings over a new connection, whether it was dialled or accepted.
    ///
    /// Ours declines compression. As in Dask, there is no time limit on the peer's: a server
    /// should greet each client in a task of its own.
    ///
    /// # Errors
    ///
    /// [`Error::Malformed`] if the peer's first message is not a greeting.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the endpoint.
    pub async fn handshake(endpoint: Endpoint) -> Result<Self> {
        let mut comm = Self { endpoint, mid_exchange: false };
        comm.send(&Value::map([
            ("compression", Value::None),
            // Dask records its peer's version of Python, but nothing depends on it.
            ("python", Value::list([0, 0, 0])),
            ("pickle-protocol", 5.into()),
        ]))
        .await?;

        match comm.recv().await?["pickle-protocol"].as_int() {
            Some(_) => Ok(comm),
            None => Err(Error::Malformed("its first message is not Dask's greeting".into())),
        }
    }

    /// Calls the peer's handler `op` with keyword arguments, and returns its reply.
    ///
    /// A Dask server answers an `op` that it does not know with [`Value::None`]. The arguments
    /// `op` and `reply` belong to the protocol; use [`send`](Self::send) for a call with no reply.
    ///
    /// # Errors
    ///
    /// [`Error::Remote`] if the handler raised an exception, which leaves the comm usable.
    ///
    /// # Cancel safety
    ///
    /// Not cancel-safe: the handler may run, and later requests fail with [`Error::OutOfStep`].
    pub async fn request<'a>(
        &mut self,
        op: &str,
        arguments: impl IntoIterator<Item = (&'a str, Value)>,
    ) -> Result<Value> {
        let mut fields = vec![("op", Value::from(op)), ("reply", true.into())];
        for (name, value) in arguments {
            if fields.iter().any(|(taken, _)| *taken == name) {
                return Err(Error::InvalidInput(format!(
                    "the request already has a field {name:?}; leave that argument out"
                )));
            }
            fields.push((name, value));
        }
        let request = Value::map(fields).to_message()?;

        if self.mid_exchange {
            return Err(Error::OutOfStep);
        }
        self.mid_exchange = true;
        let sent = self.endpoint.send_message(request).await;
        self.mid_exchange = sent.is_ok();
        sent?;
        // A reply that could not be received, for want of memory say, may still be queued.
        let reply = self.endpoint.recv_message().await?;
        self.mid_exchange = false;

        let reply = Value::from_message(reply)?;
        if reply["status"].as_str() != Some(UNCAUGHT_ERROR) {
            return Ok(reply);
        }
        let text = |field: &str| reply[field].as_str().unwrap_or_default().to_owned();
        Err(Error::Remote { exception: text("exception_text"), traceback: text("traceback_text") })
    }

    /// Fetches the value of a task from a worker, or `None` if that worker does not hold it.
    ///
    /// This is the `get_data` request, with the acknowledgement that the worker then waits for.
    ///
    /// # Errors
    ///
    /// Those of [`request`](Self::request), and [`Error::Busy`].
    ///
    /// # Cancel safety
    ///
    /// As [`request`](Self::request).
    pub async fn get_data(&mut self, key: impl Into<Value>) -> Result<Option<Value>> {
        let mut reply = self.request("get_data", [("keys", Value::list([key]))]).await?;
        match reply["status"].as_str() {
            Some("OK") => {}
            Some("busy") => return Err(Error::Busy),
            _ => return Err(Error::Malformed("it does not answer get_data as a worker".into())),
        }

        self.mid_exchange = true;
        self.send(&"OK".into()).await?;
        self.mid_exchange = false;

        match reply.remove("data") {
            Some(Value::Map(data)) => Ok(data.into_iter().next().map(|(_, value)| value)),
            _ => Err(Error::Malformed("its reply to get_data has no data".into())),
        }
    }

    /// Waits for the peer's next request, or returns `None` once the peer has closed the comm.
    ///
    /// Dask's own `close` request is answered here.
    ///
    /// # Errors
    ///
    /// [`Error::Malformed`] if the message is not a request.
    ///
    /// # Cancel safety
    ///
    /// No request is lost, but for `close`.
    pub async fn next_request(&mut self) -> Result<Option<Request<'_>>> {
        let mut arguments = match self.recv().await {
            Err(Error::Transport(error)) if error.kind() == ErrorKind::Closed => return Ok(None),
            received => received?,
        };
        let Some(Value::Str(op)) = arguments.remove("op") else {
            return Err(Error::Malformed("it sent a request that names no op".into()));
        };
        let mut flag = |name| arguments.remove(name).and_then(|flag| flag.as_bool());
        let wants_reply = flag("reply").unwrap_or(true);
        let wants_close = flag("close").unwrap_or(false);
        arguments.remove("serializers");

        let request = Request { comm: self, op, arguments, wants_reply, wants_close };
        if request.op != "close" {
            return Ok(Some(request));
        }
        request.reply("OK").await?;
        Ok(None)
    }

    /// Sends one value, as `Comm.write` does in Python.
    ///
    /// # Errors
    ///
    /// Those of [`Value::to_message`] and [`Endpoint::send_message`].
    ///
    /// # Cancel safety
    ///
    /// The value arrives whole or not at all.
    pub async fn send(&mut self, value: &Value) -> Result<()> {
        Ok(self.endpoint.send_message(value.to_message()?).await?)
    }

    /// Receives one value, as `Comm.read` does in Python.
    ///
    /// # Errors
    ///
    /// Those of [`Endpoint::recv_message`] and [`Value::from_message`].
    ///
    /// # Cancel safety
    ///
    /// No value is lost.
    pub async fn recv(&mut self) -> Result<Value> {
        Value::from_message(self.endpoint.recv_message().await?)
    }

    /// Closes the connection gracefully. See [`Endpoint::close`] for errors and cancel safety.
    pub async fn close(self) -> Result<()> {
        Ok(self.endpoint.close().await?)
    }

    /// The connection underneath, for its addresses, transports and statistics.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }
}

/// A call from the peer, which waits until it gets [`reply`](Self::reply) or [`fail`](Self::fail).
#[derive(Debug)]
#[must_use = "the peer is waiting for an answer"]
pub struct Request<'a> {
    comm: &'a mut Comm,
    op: String,
    arguments: Value,
    wants_reply: bool,
    wants_close: bool,
}

impl Request<'_> {
    /// The name of the handler that the peer called.
    pub fn op(&self) -> &str {
        &self.op
    }

    /// The keyword arguments, as a [`Value::Map`].
    pub fn arguments(&self) -> &Value {
        &self.arguments
    }

    /// Makes the call raise an `Exception` with this text. Otherwise as [`reply`](Self::reply).
    pub async fn fail(self, reason: &str) -> Result<()> {
        self.reply(Value::map([
            ("status", UNCAUGHT_ERROR),
            ("exception", reason),
            ("exception_text", reason),
            ("traceback_text", ""),
        ]))
        .await
    }

    /// Answers the call, unless the peer asked for no reply, and closes the comm if it asked for
    /// that. See [`Comm::send`] for errors and cancel safety.
    pub async fn reply(self, value: impl Into<Value>) -> Result<()> {
        if self.wants_reply {
            self.comm.send(&value.into()).await?;
        }
        if self.wants_close {
            self.comm.endpoint.close().await?;
        }
        Ok(())
    }
}

/// The `status` of a reply that stands for an exception.
const UNCAUGHT_ERROR: &str = "uncaught-error";
