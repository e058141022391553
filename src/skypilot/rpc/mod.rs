//! skylet's gRPC services, on loopback. Generated types stop here.

mod abrupt;
mod autostop;
mod jobs;
mod managed;
mod peer;
mod serve;
mod tail;

#[allow(missing_docs, clippy::all, clippy::pedantic)]
pub mod proto {
    pub mod autostop {
        tonic::include_proto!("autostop.v1");
    }
    pub mod jobs {
        tonic::include_proto!("jobs.v1");
    }
    pub mod managed {
        tonic::include_proto!("managed_jobs.v1");
    }
    pub mod serve {
        tonic::include_proto!("serve.v1");
    }
}

use futures::StreamExt;
use prost::Message;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{Request, Response, Status};

use self::abrupt::Abrupt;
use self::proto::autostop::autostop_service_server::AutostopServiceServer;
use self::proto::jobs::jobs_service_server::JobsServiceServer;
use self::proto::managed::managed_jobs_service_server::ManagedJobsServiceServer;
use self::proto::serve::serve_service_server::ServeServiceServer;
use super::Skylet;
use super::controller::relay::{self, Service};
use super::controller::signs;
use crate::model::error::{Doing, Error, Result};
use crate::process::sockets::accepted;
use crate::wire::Answer;

/// How many callers are being looked up at once.
const CHECKED_AT_ONCE: usize = 8;

pub(super) async fn serve(skylet: Skylet, listeners: Vec<std::net::TcpListener>) {
    let listen = |listener: std::net::TcpListener| {
        listener.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(listener)).doing("listen")
    };
    let serving = async {
        let listeners = listeners.into_iter().map(listen).collect::<Result<Vec<_>>>()?;
        let callers = accepted(futures::stream::select_all(listeners.into_iter().map(TcpListenerStream::new)));
        let callers = callers.map(peer::admit).buffer_unordered(CHECKED_AT_ONCE).filter_map(std::future::ready);
        tonic::transport::Server::builder()
            .add_service(JobsServiceServer::new(skylet.clone()))
            .add_service(AutostopServiceServer::new(skylet.clone()))
            .add_service(ManagedJobsServiceServer::new(skylet.clone()))
            .add_service(ServeServiceServer::new(skylet.clone()))
            .serve_with_incoming(callers.map(|caller| std::io::Result::Ok(Abrupt(caller))))
            .await
            .doing("serve SkyPilot")
    };
    serving.await.err().inspect(|error| tracing::error!(%error));
}

impl Skylet {
    async fn is_controller(&self) -> bool {
        self.blocking(|skylet| Ok(signs::sign(&skylet.node))).await.is_ok_and(|sign| sign.is_some())
    }

    /// On a controller, SkyPilot's own answer.
    async fn as_controller<R>(
        &self,
        service: Service,
        method: &str,
        request: &Request<impl Message>,
    ) -> Option<Answer<R>>
    where
        R: Message + Default,
    {
        self.is_controller().await.then_some(())?;
        Some(relay::call(&self.node, service, method, request.get_ref()).await)
    }
}

/// Clients show the text of INTERNAL, and retry UNAVAILABLE. Any other code either crashes them
/// or makes them repeat the call over SSH.
fn refusal(error: Error) -> Status {
    match error {
        Error::Unavailable { problem } => Status::unavailable(problem),
        error => Status::internal(error.to_string()),
    }
}

fn answer<T>(result: Result<T>) -> Answer<T> {
    result.map(Response::new).map_err(refusal)
}
