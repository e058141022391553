//! The gRPC API on the agent's socket.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use headlet::internal::Home;
use headlet::{Client, Error, JobId, JobSpec, LogQuery, OsText};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tonic::body::Body;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use tonic_reflection::pb::v1::{ServerReflectionRequest, server_reflection_client::ServerReflectionClient};

use crate::fixture::{Embedded, in_time};

const SERVICES: [&str; 3] = ["headlet.v1.Jobs", "headlet.v1.Requests", "headlet.v1.Node"];

/// What a generic gRPC client has: HTTP/2, and nothing of headlet's.
struct Connection(hyper::client::conn::http2::SendRequest<Body>);

impl tonic::codegen::Service<hyper::Request<Body>> for Connection {
    type Response = hyper::Response<hyper::body::Incoming>;
    type Error = hyper::Error;
    type Future = futures::future::BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, cx: &mut std::task::Context<'_>) -> std::task::Poll<hyper::Result<()>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: hyper::Request<Body>) -> Self::Future {
        Box::pin(self.0.send_request(request))
    }
}

async fn connect(agent: &Embedded) -> (Connection, hyper::Uri) {
    let socket = tokio::net::UnixStream::connect(Home::at(&agent.home()).socket()).await.unwrap();
    let handshake = hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(socket));
    let (sender, connection) = in_time(handshake).await.unwrap();
    tokio::spawn(connection);
    (Connection(sender), hyper::Uri::from_static("http://localhost"))
}

#[tokio::test]
async fn arguments_directories_and_variables_need_not_be_utf8() {
    let agent = Embedded::start();
    let client = Client::connect_to(agent.home()).await.unwrap();
    let cwd = agent.path("").join(OsStr::from_bytes(b"dir\xfd"));
    std::fs::create_dir(&cwd).unwrap();
    let argv: [&[u8]; 4] = [b"sh", b"-c", br#"printf '%s ' "$0" "$VALUE" "${PWD##*/}""#, b"arg\xff"];
    let spec = JobSpec::argv(argv.map(|word| OsText::from_bytes(word.into()))).cwd(&cwd);
    let id = client.submit(spec.env("VALUE", OsStr::from_bytes(b"env\xfe"))).await.unwrap().id;
    let output = in_time(client.log(id, LogQuery::following()).collect_bytes()).await.unwrap();
    assert_eq!(output, b"arg\xff env\xfe dir\xfd ");
    assert_eq!(client.job(id).await.unwrap().cwd.as_path(), cwd);
}

#[tokio::test]
async fn a_client_sees_the_same_jobs_and_errors_as_the_handle() {
    let agent = Embedded::start();
    let client = Client::connect_to(agent.home()).await.unwrap();
    let id = client.submit(JobSpec::shell("exit 3").name("three")).await.unwrap().id;
    assert_eq!(in_time(client.wait(id)).await, agent.job(id).await);
    assert_eq!(client.job(JobId(99)).await, Err(Error::UnknownJob { job: JobId(99).into() }));
}

#[tokio::test]
async fn every_service_reports_its_health() {
    let agent = Embedded::start();
    let (connection, origin) = connect(&agent).await;
    let mut health = HealthClient::with_origin(connection, origin);
    for service in SERVICES.into_iter().chain([""]) {
        let answer = in_time(health.check(HealthCheckRequest { service: service.into() })).await.unwrap();
        assert_eq!(answer.into_inner().status(), ServingStatus::Serving, "{service}");
    }
}

#[tokio::test]
async fn reflection_lists_every_service() {
    let agent = Embedded::start();
    let (connection, origin) = connect(&agent).await;
    let mut reflection = ServerReflectionClient::with_origin(connection, origin);
    let message_request = Some(MessageRequest::ListServices(String::new()));
    let requests = futures::stream::iter([ServerReflectionRequest { host: String::new(), message_request }]);
    let mut answers = in_time(reflection.server_reflection_info(requests)).await.unwrap().into_inner();
    let answer = in_time(answers.message()).await.unwrap().unwrap().message_response;
    let Some(MessageResponse::ListServicesResponse(listed)) = answer else { panic!("{answer:?}") };
    for name in SERVICES {
        assert!(listed.service.iter().any(|service| service.name == name), "{name} is missing");
    }
}
