//! Autostop: owns the rule, the idle clock and the stop itself.
//!
//! It receives `TableChanged` from the supervisor and `AutostopOrder`s from the facade and the
//! ticker. When the time is up it closes the supervisor's gate, then runs the hooks and the stop
//! command as requests. Its state is stored, so the next agent goes on counting.

use std::time::Duration;

use actix::{Actor, ActorFuture, ActorFutureExt, AsyncContext, Context, Handler, Recipient, SpawnHandle, WrapFuture};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::messages::*;
use super::model::{Activity, Countdown, stop_retry_delay};
use super::{AutostopStatus, teardown};
use crate::actors::requests::RequestOrder;
use crate::actors::supervisor::{Acknowledgement, Commit, Gate, TableChanged};
use crate::actors::{Inspect, ask, watched};
use crate::model::autostop::{AutostopChange, AutostopRule, Hook, HookEvent, WaitFor};
use crate::model::error::{Error, Result};
use crate::model::limits;
use crate::model::operation::OperationName;
use crate::model::time::Now;
use crate::process::clock::Clock;
use crate::store::{RecordKey, Setting, encode};

/// Where [`Saved`] is stored.
pub const SETTING: Setting = Setting("autostop");
/// If the machine is still up this long after a stop that reported success, it is open again.
const STOP_TAKES_AT_MOST: Duration = Duration::from_secs(600);
/// The command that started the agent may be a submit or `autostop --off`, and must be heard first.
const PAUSE_AFTER_START: Duration = Duration::from_secs(1);
const LOOK_FOR_RESUME_EVERY: Duration = Duration::from_secs(2);

/// What outlives the agent.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Saved {
    rule: Option<AutostopRule>,
    last_stop_command: Option<String>,
    hooks: Vec<Hook>,
    /// The boot that the rest is about.
    boot: String,
    countdown: Countdown,
    hooks_ran: bool,
}

pub struct Peers {
    pub commits: Recipient<Commit>,
    pub gate: Recipient<Gate>,
    pub requests: Recipient<RequestOrder>,
    pub clock: Clock,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum StopStage {
    Counting,
    Stopping,
    /// The stop command succeeded, at this uptime and after this much sleep.
    Stopped(Duration, Duration),
}

pub struct Autostop {
    peers: Peers,
    saved: Saved,
    delegation: Option<Delegation>,
    default_stop_command: Option<String>,
    activity: Activity,
    stage: StopStage,
    /// The timer, or the step of the stop, that is under way.
    pending: Option<SpawnHandle>,
    /// When that timer is due.
    expected: Option<Duration>,
    failures: u32,
    not_before: Duration,
    last_error: Option<String>,
}

impl Actor for Autostop {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.look(ctx);
    }
}

impl Autostop {
    pub fn new(
        peers: Peers,
        mut saved: Saved,
        boot: String,
        default_stop_command: Option<String>,
        activity: Activity,
    ) -> Self {
        if saved.boot != boot {
            saved = Saved { boot, countdown: Countdown::default(), hooks_ran: false, ..saved };
        }
        let pause = saved.rule.as_ref().map_or(Duration::ZERO, |rule| rule.idle.min(PAUSE_AFTER_START));
        Self {
            not_before: (peers.clock)().uptime + pause,
            peers,
            saved,
            delegation: None,
            default_stop_command,
            activity,
            stage: StopStage::Counting,
            pending: None,
            expected: None,
            failures: 0,
            last_error: None,
        }
    }

    fn rule(&self) -> Option<&AutostopRule> {
        self.delegation.as_ref().map(|delegation| &delegation.rule).or(self.saved.rule.as_ref())
    }

    fn now(&self) -> Now {
        (self.peers.clock)()
    }

    fn save(&self, acknowledgement: Acknowledgement) {
        let record = Some((RecordKey::Setting(SETTING), encode(&self.saved).ok()));
        self.peers.commits.do_send(Commit { record, acknowledgement });
    }

    /// Makes this the one thing that is under way.
    fn next(&mut self, step: impl ActorFuture<Self, Output = ()> + 'static, ctx: &mut Context<Self>) {
        if let Some(earlier) = self.pending.replace(ctx.spawn(step)) {
            let _ = ctx.cancel_future(earlier);
        }
    }

    fn look_after(&mut self, pause: Duration, ctx: &mut Context<Self>) {
        self.expected = Some(self.now().uptime + pause);
        self.next(tokio::time::sleep(pause).into_actor(self).map(|(), autostop, ctx| autostop.look(ctx)), ctx);
    }

    /// Counts SSH sessions if they matter, then decides.
    fn look(&mut self, ctx: &mut Context<Self>) {
        let matter = self.rule().is_some_and(|rule| rule.wait_for == WaitFor::JobsAndSsh) && !self.activity.has_jobs();
        let sessions = async move { if matter { spawn_blocking(super::ssh::sessions).await.unwrap_or(0) } else { 0 } };
        let decide = |sessions, autostop: &mut Self, ctx: &mut Context<Self>| {
            autostop.activity.ssh_sessions = sessions;
            autostop.decide(ctx);
        };
        self.next(sessions.into_actor(self).map(decide), ctx);
    }

    /// Brings the idle clock up to date, and returns the time left if it is running.
    fn observe(&mut self) -> Option<Duration> {
        let rule = self.rule()?.clone();
        let before = self.saved.countdown;
        let now = self.now();
        let left = self.saved.countdown.observe(&rule, self.activity, self.expected, now);
        if self.saved.countdown != before {
            self.saved.hooks_ran &= left.is_some();
            self.save(Acknowledgement::unwanted());
        }
        left.map(|left| left.max(self.not_before.saturating_sub(now.uptime)))
    }

    fn decide(&mut self, ctx: &mut Context<Self>) {
        if let StopStage::Stopped(at, slept) = self.stage {
            let now = self.now();
            if now.uptime < at + STOP_TAKES_AT_MOST && now.slept < slept + Duration::from_secs(1) {
                return self.look_after(LOOK_FOR_RESUME_EVERY, ctx);
            }
            self.start_afresh();
        }
        let left = self.observe();
        let Some(rule) = self.rule().cloned() else { return };
        self.expected = None;
        match left.into_iter().chain(rule.ssh_interval().filter(|_| !self.activity.has_jobs())).min() {
            Some(Duration::ZERO) => self.begin_stop(rule, ctx),
            Some(pause) => self.look_after(pause, ctx),
            None => {}
        }
    }

    fn start_afresh(&mut self) {
        self.peers.gate.do_send(Gate::Open);
        self.saved.countdown = Countdown::default();
        self.saved.hooks_ran = false;
        self.stage = StopStage::Counting;
        self.failures = 0;
        self.not_before = Duration::ZERO;
        self.last_error = None;
    }

    fn begin_stop(&mut self, rule: AutostopRule, ctx: &mut Context<Self>) {
        self.stage = StopStage::Stopping;
        let only_if_idle = rule.wait_for != WaitFor::Nothing;
        let closed = ask(&self.peers.gate, move |reply| Gate::Close { only_if_idle, reply });
        let proceed = move |closed: Result<bool>, autostop: &mut Self, ctx: &mut Context<Self>| match closed {
            Ok(true) => autostop.stop(rule, ctx),
            // A job got in first.
            _ => {
                autostop.start_afresh();
                autostop.look_after(Duration::from_millis(100), ctx);
            }
        };
        self.next(closed.into_actor(self).map(proceed), ctx);
    }

    /// Stores that the hooks have run before it runs them, so that no restart runs them again.
    fn hooks_once(&mut self, event: HookEvent) -> impl Future<Output = Result<()>> + use<> {
        let hooks =
            if std::mem::replace(&mut self.saved.hooks_ran, true) { Vec::new() } else { self.saved.hooks.clone() };
        let (reply, saved) = tokio::sync::oneshot::channel();
        self.save(Acknowledgement::new(reply, ()));
        let requests = self.peers.requests.clone();
        async move {
            let _ = saved.await;
            teardown::run_hooks(&requests, hooks, event).await
        }
    }

    fn stop(&mut self, rule: AutostopRule, ctx: &mut Context<Self>) {
        tracing::info!(operation = %OperationName::AutostopStop, event = %rule.event(), "the machine is idle");
        let hooks = self.hooks_once(rule.event());
        let requests = self.peers.requests.clone();
        let event = rule.event();
        let owner = self.delegation.as_ref().map(|delegation| delegation.owner.clone());
        let stopping = async move {
            let stopped = match (hooks.await, owner) {
                (_, Some(owner)) => ask(&owner, ToOwner::Stop).await,
                // What the hook was to save would be deleted with the machine.
                (Err(failure), None) if rule.down => return (Err(failure), true),
                (_, None) => teardown::run_stop_command(&requests, rule.stop_command.unwrap_or_default(), event).await,
            };
            (stopped, false)
        };
        let conclude = |(result, repeats_hooks): (Result<()>, bool), autostop: &mut Self, ctx: &mut Context<Self>| {
            if repeats_hooks {
                autostop.saved.hooks_ran = false;
                autostop.save(Acknowledgement::unwanted());
            }
            let now = autostop.now();
            autostop.last_error = result.as_ref().err().map(ToString::to_string);
            if let Err(error) = result {
                tracing::error!(%error, "the stop failed, and will be tried again; `headlet requests` has its log");
                autostop.peers.gate.do_send(Gate::Open);
                autostop.failures += 1;
                autostop.stage = StopStage::Counting;
                autostop.not_before = now.uptime + stop_retry_delay(autostop.failures);
            } else {
                autostop.stage = StopStage::Stopped(now.uptime, now.slept);
            }
            autostop.look(ctx);
        };
        self.next(stopping.into_actor(self).map(conclude), ctx);
    }

    /// The rule that a change puts in force.
    fn resolve(&self, change: AutostopChange) -> Result<Option<AutostopRule>> {
        let AutostopChange::Set(rule) = change else { return Ok(None) };
        let known = || self.saved.last_stop_command.clone().or_else(|| self.default_stop_command.clone());
        match rule.stop_command.clone().or_else(known).filter(|command| !command.trim().is_empty()) {
            _ if rule.idle > limits::LONGEST_DURATION => Err(Error::invalid("the idle time is over ten years")),
            Some(command) => Ok(Some(AutostopRule { stop_command: Some(command), ..rule })),
            None => Err(Error::invalid(
                "autostop needs a stop command, and none is assumed: give --stop-command, or stop_command in the \
                 settings, such as 'sudo shutdown -h now' or 'aws ec2 stop-instances --instance-ids ID'",
            )),
        }
    }

    fn change(
        &mut self,
        change: Option<AutostopChange>,
        hooks: Option<Vec<Hook>>,
        ctx: &mut Context<Self>,
    ) -> Result<()> {
        if hooks.as_ref().is_some_and(|hooks| hooks.len() > limits::HOOKS) {
            return Err(Error::invalid(format_args!("there may be at most {} hooks", limits::HOOKS)));
        }
        if let Some(change) = change {
            let given = if let AutostopChange::Set(rule) = &change { rule.stop_command.clone() } else { None };
            self.saved.rule = self.resolve(change)?;
            self.saved.last_stop_command = given.or(self.saved.last_stop_command.take());
            if let Some(delegation) = self.delegation.take() {
                let _ = delegation.owner.send(ToOwner::Overruled);
            }
            self.restart(ctx);
        }
        if let Some(hooks) = hooks {
            self.saved.hooks = hooks;
        }
        Ok(())
    }

    fn restart(&mut self, ctx: &mut Context<Self>) {
        self.start_afresh();
        self.observe();
        self.look(ctx);
    }

    fn note(&mut self, activity: Activity, ctx: &mut Context<Self>) {
        let had_jobs = std::mem::replace(&mut self.activity, activity).has_jobs();
        if had_jobs != activity.has_jobs() && self.stage == StopStage::Counting && self.rule().is_some() {
            self.observe();
            self.look(ctx);
        }
    }
}

impl Handler<AutostopOrder> for Autostop {
    type Result = ();

    fn handle(&mut self, order: AutostopOrder, ctx: &mut Context<Self>) {
        match order {
            AutostopOrder::Check { change, reply } => _ = reply.send(self.resolve(change).map(drop)),
            AutostopOrder::Change { change, hooks, reply } => match self.change(change, hooks, ctx) {
                Ok(()) => self.save(Acknowledgement::new(reply, ())),
                Err(refusal) => _ = reply.send(Err(refusal)),
            },
            AutostopOrder::Preempted { reply } => {
                let hooks = self.hooks_once(HookEvent::Preemption);
                watched::spawn("preemption hooks", async move {
                    let _ = hooks.await;
                    let _ = reply.send(Ok(()));
                });
            }
            AutostopOrder::Reconsider if self.stage == StopStage::Counting => self.look(ctx),
            AutostopOrder::Reconsider => {}
            AutostopOrder::Delegate(None) if self.delegation.is_none() => {}
            AutostopOrder::Delegate(delegation) => {
                self.delegation = delegation;
                self.restart(ctx);
            }
            AutostopOrder::Services(services) => self.note(Activity { services, ..self.activity }, ctx),
            AutostopOrder::OtherJobs(other_jobs) => self.note(Activity { other_jobs, ..self.activity }, ctx),
        }
    }
}

impl Handler<TableChanged> for Autostop {
    type Result = ();

    fn handle(&mut self, TableChanged { unfinished, .. }: TableChanged, ctx: &mut Context<Self>) {
        self.note(Activity { jobs: unfinished, ..self.activity }, ctx);
    }
}

impl Handler<Inspect<AutostopStatus>> for Autostop {
    type Result = ();

    fn handle(&mut self, Inspect(reply): Inspect<AutostopStatus>, _: &mut Context<Self>) {
        let stopping = self.stage != StopStage::Counting;
        let _ = reply.send(Ok(AutostopStatus {
            stops_in: if stopping { None } else { self.observe() },
            kept_awake_by: self.rule().and_then(|rule| self.activity.keeping_awake(rule.wait_for)),
            rule: self.rule().cloned(),
            stopping,
            last_error: self.last_error.clone(),
            hooks: self.saved.hooks.clone(),
        }));
    }
}
