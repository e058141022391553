//! `serve.v1.ServeService`, over headlet's own services and pools.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use tonic::Request;

use super::answer;
use super::proto::serve::serve_service_server::ServeService;
use super::proto::serve::{self as wire, ServiceNames};
use crate::model::error::{Error, Result};
use crate::model::time::Timestamp;
use crate::serve::controller::Intent;
use crate::serve::model::{ReplicaState, ReplicaStatus, ServiceKind, ServiceState, ServiceStatus};
use crate::skypilot::Skylet;
use crate::skypilot::controller::relay::SERVE;
use crate::skypilot::model::managed::INFRA;
use crate::skypilot::pickle::Value;
use crate::snapshot::Pattern;
use crate::taskfile::{TaskFile, TaskFileOptions};
use crate::wire::Answer;

const STATES: &str = "sky.serve.serve_state";
/// Clients wait a little longer than this.
const REGISTRATION_PATIENCE: Duration = Duration::from_secs(60);
const LOOK_FOR_REGISTRATION_EVERY: Duration = Duration::from_millis(200);

#[tonic::async_trait]
impl ServeService for Skylet {
    async fn get_service_status(
        &self,
        request: Request<wire::GetServiceStatusRequest>,
    ) -> Answer<wire::GetServiceStatusResponse> {
        if let Some(answer) = self.as_controller(SERVE, "GetServiceStatus", &request).await {
            return answer;
        }
        let wire::GetServiceStatusRequest { service_names, pool } = request.into_inner();
        let jobs_in_lists = self.node.runtime.lists_a_workers_jobs;
        let encode = |status: ServiceStatus| wire::ServiceStatus { status: record(&status, jobs_in_lists) };
        let found = self.matching(service_names, pool).await;
        answer(found.map(|found| wire::GetServiceStatusResponse { statuses: found.into_iter().map(encode).collect() }))
    }

    async fn add_version(&self, request: Request<wire::AddVersionRequest>) -> Answer<wire::AddVersionResponse> {
        if let Some(answer) = self.as_controller(SERVE, "AddVersion", &request).await {
            return answer;
        }
        let reserved = match self.agent.reserve_version(request.into_inner().service_name).await {
            Err(Error::UnknownService { .. }) => Ok(1),
            reserved => reserved,
        };
        answer(reserved.map(|version| wire::AddVersionResponse { version: version.into() }))
    }

    async fn terminate_services(
        &self,
        request: Request<wire::TerminateServicesRequest>,
    ) -> Answer<wire::TerminateServicesResponse> {
        if let Some(answer) = self.as_controller(SERVE, "TerminateServices", &request).await {
            return answer;
        }
        answer(self.terminate(request.into_inner()).await.map(|message| wire::TerminateServicesResponse { message }))
    }

    async fn terminate_replica(
        &self,
        request: Request<wire::TerminateReplicaRequest>,
    ) -> Answer<wire::TerminateReplicaResponse> {
        if let Some(answer) = self.as_controller(SERVE, "TerminateReplica", &request).await {
            return answer;
        }
        let wire::TerminateReplicaRequest { service_name: name, replica_id: id, .. } = request.into_inner();
        let message = format!("Replica {id} of service '{name}' is scheduled to be terminated.");
        let ended = self.agent.end_replica(&name, id.try_into().unwrap_or(0)).await;
        answer(ended.map(|()| wire::TerminateReplicaResponse { message }))
    }

    async fn wait_service_registration(
        &self,
        request: Request<wire::WaitServiceRegistrationRequest>,
    ) -> Answer<wire::WaitServiceRegistrationResponse> {
        if let Some(answer) = self.as_controller(SERVE, "WaitServiceRegistration", &request).await {
            return answer;
        }
        let give_up = tokio::time::Instant::now() + REGISTRATION_PATIENCE;
        loop {
            match self.agent.service(&request.get_ref().service_name).await {
                Err(Error::UnknownService { .. }) if tokio::time::Instant::now() < give_up => {}
                found => {
                    return answer(
                        found.map(|status| wire::WaitServiceRegistrationResponse {
                            lb_port: port(&status).unwrap_or(0),
                        }),
                    );
                }
            }
            tokio::time::sleep(LOOK_FOR_REGISTRATION_EVERY).await;
        }
    }

    async fn update_service(
        &self,
        request: Request<wire::UpdateServiceRequest>,
    ) -> Answer<wire::UpdateServiceResponse> {
        if let Some(answer) = self.as_controller(SERVE, "UpdateService", &request).await {
            return answer;
        }
        answer(self.update(request.into_inner()).await.map(|()| wire::UpdateServiceResponse {}))
    }
}

impl Skylet {
    /// The names are shell patterns.
    async fn matching(&self, names: Option<ServiceNames>, pool: bool) -> Result<Vec<ServiceStatus>> {
        let patterns =
            names.map(|list| list.names.iter().filter_map(|name| Pattern::new(name.as_bytes())).collect::<Vec<_>>());
        let is_named = |name: &str| {
            patterns.as_ref().is_none_or(|all| all.iter().any(|one| one.matches(name.as_bytes(), 0, false)))
        };
        let mut all = self.agent.services().await?;
        all.retain(|status| (status.kind == ServiceKind::Pool) == pool && is_named(&status.name));
        Ok(all)
    }

    /// Returns what the client prints. A failed service needs no purge: it cannot have leaked anything.
    async fn terminate(&self, request: wire::TerminateServicesRequest) -> Result<String> {
        let noun = if request.pool { "Pool" } else { "Service" };
        let mut lines = Vec::new();
        let mut ended = Vec::new();
        for ServiceStatus { name, .. } in self.matching(request.service_names, request.pool).await? {
            match self.agent.order_down(&name, None, false).await {
                Ok(()) => ended.push(format!("'{name}'")),
                Err(refusal @ (Error::Invalid { .. } | Error::Rejected { .. })) => lines.push(refusal.to_string()),
                Err(error) => return Err(error),
            }
        }
        lines.push(match &ended[..] {
            [] => format!("No {} to terminate.", noun.to_lowercase()),
            [one] => format!("{noun} {one} is scheduled to be terminated."),
            several => format!("{noun}s {} are scheduled to be terminated.", several.join(", ")),
        });
        Ok(lines.join("\n"))
    }

    /// Between AddVersion and this call, a client uploads the new version's task file.
    async fn update(
        &self,
        wire::UpdateServiceRequest { service_name: name, version, mode, .. }: wire::UpdateServiceRequest,
    ) -> Result<()> {
        let mode = mode.parse()?;
        let number = u32::try_from(version).unwrap_or(0);
        if self.agent.service(&name).await?.version == number {
            return Ok(());
        }
        let path = self.node.fixed(&format!("serve/{}/task_v{version}.yaml", name.replace('-', "_")));
        let home = self.node.home.clone();
        let options =
            TaskFileOptions { base_dir: home.clone(), home_dir: Some(home.clone()), ..TaskFileOptions::default() };
        let file = self.blocking(move |_| TaskFile::read(&path, &options)).await?;
        let mut spec =
            file.service.ok_or_else(|| Error::invalid("the uploaded task file has neither `service` nor `pool`"))?;
        spec.replica = spec.replica.cwd(home);
        self.agent.deploy(&name, spec, Intent::Update(mode, Some(number))).await.map(drop)
    }
}

fn port(status: &ServiceStatus) -> Option<i64> {
    status.endpoint.as_ref()?.rsplit(':').next()?.parse().ok()
}

fn or_none<T>(value: Option<T>, wrap: impl FnOnce(T) -> Value) -> Value {
    value.map_or(Value::None, wrap)
}

fn number(number: u32) -> Value {
    Value::Int(number.into())
}

fn epoch(time: Timestamp) -> Value {
    Value::Int((time.as_micros() / 1_000_000) as i64)
}

/// Clients unpickle each value.
fn record(status: &ServiceStatus, jobs_in_lists: bool) -> HashMap<String, String> {
    let scaling = &status.scaling;
    let is_pool = status.kind == ServiceKind::Pool;
    let state = match status.state {
        ServiceState::Starting => "REPLICA_INIT",
        ServiceState::Ready => "READY",
        ServiceState::Idle => "NO_REPLICA",
        ServiceState::Failed => "FAILED",
        ServiceState::Stopping => "SHUTTING_DOWN",
    };
    let noun = if is_pool { "worker" } else { "replica" };
    let policy = match scaling.min == scaling.max {
        true => format!("Fixed {}", crate::model::text::counted(scaling.min, noun)),
        false => format!("Autoscaling from {} to {} {noun}s", scaling.min, scaling.max),
    };
    let ready = status.replicas.iter().filter(|replica| replica.state == ReplicaState::Ready);
    let versions: BTreeSet<u32> = ready.map(|replica| replica.version).collect();
    let fields = [
        ("name", Value::text(&status.name)),
        ("status", Value::Call(STATES, "ServiceStatus", vec![Value::text(state)])),
        ("pool", Value::Bool(is_pool)),
        ("policy", Value::text(policy)),
        ("requested_resources_str", Value::text(format!("1x[{}]", status.resources))),
        ("load_balancing_policy", Value::text(status.balancing.as_str())),
        ("load_balancer_port", or_none(port(status), Value::Int)),
        ("controller_port", Value::None),
        ("controller_job_id", Value::None),
        ("tls_encrypted", Value::Bool(false)),
        ("uptime", or_none(status.ready_at, epoch)),
        ("version", number(status.version)),
        ("target_num_replicas", number(status.target)),
        ("active_versions", Value::List(versions.into_iter().map(number).collect())),
        ("replica_info", Value::List(status.replicas.iter().map(|one| replica(status, one, jobs_in_lists)).collect())),
    ];
    fields.into_iter().map(|(key, value)| (key.into(), BASE64_STANDARD.encode(value.pickled()))).collect()
}

fn replica(service: &ServiceStatus, replica: &ReplicaStatus, jobs_in_lists: bool) -> Value {
    let state = match replica.state {
        ReplicaState::Pending => "PENDING",
        ReplicaState::SettingUp => "PROVISIONING",
        ReplicaState::Starting => "STARTING",
        ReplicaState::Ready => "READY",
        ReplicaState::NotReady => "NOT_READY",
        ReplicaState::Draining | ReplicaState::Stopping | ReplicaState::Stopped => "SHUTTING_DOWN",
        ReplicaState::Failed => "FAILED",
    };
    let job = replica.used_by.and_then(|job| job.id.0.try_into().ok()).map(Value::Int);
    let resources = Value::text(format!("1x[{}]", service.resources));
    Value::Dict(vec![
        ("replica_id", number(replica.id)),
        ("name", Value::text(format!("{}-{}", service.name, replica.id))),
        ("version", number(replica.version)),
        ("status", Value::Call(STATES, "ReplicaStatus", vec![Value::text(state)])),
        ("status_detail", or_none(replica.reason.as_ref(), Value::text)),
        ("endpoint", or_none(replica.port, |port| Value::text(format!("http://127.0.0.1:{port}")))),
        ("launched_at", epoch(replica.launched_at)),
        ("handle", Value::None),
        ("is_spot", Value::Bool(false)),
        ("infra", Value::text(INFRA)),
        ("resources_str", resources.clone()),
        ("resources_str_full", resources),
        ("used_by", if jobs_in_lists { Value::List(job.into_iter().collect()) } else { job.unwrap_or(Value::None) }),
    ])
}
