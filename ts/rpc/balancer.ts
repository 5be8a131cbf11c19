// Gives each call to the server that the rotation chooses, and holds calls while none has room.

import type { Link } from '../channels/link'
import { afterRunning, type Clock } from '../common/clock'
import { nothing } from '../common/deadline'
import { errorAt, type WeftError } from '../common/errors'
import { Queue } from '../common/queue'
import type { Address } from '../common/types'
import { noCalls } from './call-counts'
import { CallWatch } from './call-watch'
import { type CallTerms, ClientCall } from './client-call'
import { ClientSession } from './client-session'
import { Rotation } from './rotation'

/** How long a call with no deadline waits while no server is connected. */
const UNAVAILABLE_MS = 10_000
const MOST_WAITING = 2 ** 20

export interface BalancerOwner {
  /** Why no server is connected, if that is known. */
  lastError(): Error | undefined
  /** Called when the first call starts, and when the last has settled. */
  handleBusy(isBusy: boolean): void
}

/** Hears what becomes of one connection. */
export interface SessionObserver {
  handleReady(): void
  handleRetired(error: Error | undefined): void
}

export class Balancer {
  unsettledCalls = 0
  /** The calls that no server has been given yet. */
  waitingCount = 0
  readonly sessions = new Set<ClientSession>()
  /** Of the server that was last connected. Errors name it until a call has been given to one. */
  address!: Address
  readonly #clock: Clock
  readonly #owner: BalancerOwner
  readonly #watch: CallWatch
  readonly #rotation: Rotation<ClientSession>
  #restTimerAt = Infinity
  #cancelRestTimer = nothing
  /** The calls that wait while no server has room for any call, in order. */
  readonly #waiting = new Queue<ClientCall>()
  /** By lane, the calls that wait only because their own method has no room. They hold up no other method's. */
  readonly #setAside = new Map<string, Queue<ClientCall>>()

  constructor(clock: Clock, owner: BalancerOwner) {
    this.#clock = clock
    this.#owner = owner
    this.#rotation = new Rotation(clock)
    this.#watch = new CallWatch(clock, (call) => this.#expire(call))
  }

  /** `totals` are those of the server, across its connections. */
  addSession(link: Link, maxBytes: number, observer: SessionObserver, totals = noCalls()): ClientSession {
    const rotation = this.#rotation
    const session: ClientSession = new ClientSession(link, maxBytes, totals, {
      handleReady: () => {
        this.address = link.remoteAddress
        rotation.add(session)
        if (rotation.size === 1) for (const call of this.#waitingCalls()) stopTimingWait(call)
        this.#assignWaiting()
        observer.handleReady()
      },
      handleRoom: () => this.#assignWaiting(),
      handleReadiness: () => {
        if (rotation.remove(session)) rotation.add(session)
        this.#assignWaiting()
      },
      handleOutcome: (call, hasSucceeded) => this.#handleOutcome(session, call, hasSucceeded),
      handleRetired: (error) => {
        const wasLast = rotation.remove(session) && rotation.size === 0
        if (wasLast) for (const call of this.#waitingCalls()) this.#timeWait(call)
        observer.handleRetired(error)
        // Servers that are resting or not ready may be all that is left. The user may be leaving those out next.
        if (this.waitingCount > 0) link.soon(() => this.#assignWaiting())
      },
      handleClosed: (retries) => {
        this.sessions.delete(session)
        for (const call of retries) this.#retry(call)
      },
    })
    this.sessions.add(session)
    return session
  }

  #handleOutcome(session: ClientSession, { isStream, method, sentAt }: ClientCall, hasSucceeded: boolean): void {
    if (hasSucceeded) this.#rotation.noteSuccess(session)
    else this.#rotation.noteFailure(session)
    if (hasSucceeded && !isStream && sentAt !== undefined)
      this.#rotation.noteDuration(session, method, this.#clock.now() - sentAt)
  }

  /** Throws if the request is no value. Then `start` it. */
  prepare(method: string, request: unknown, expectsStream: boolean, terms: CallTerms): ClientCall {
    const call = new ClientCall(method, request, expectsStream, terms, this.address, this.#handleSettled)
    this.unsettledCalls++
    if (this.unsettledCalls === 1) this.#owner.handleBusy(true)
    return call
  }

  start(call: ClientCall): void {
    const { timeoutMs } = call
    if (timeoutMs === 0) {
      call.expire(this.#rotation.size > 0 ? call.timedOut() : this.#unavailable(call))
    } else if (this.waitingCount >= MOST_WAITING) {
      call.fail(errorAt(this.address, 'ENOMEM', `${MOST_WAITING} calls are waiting for a server; await some of them`))
    } else {
      if (timeoutMs !== undefined) call.expiresAt = this.#clock.now() + timeoutMs
      this.#assign(call)
      if (call.needsWatching) this.#watchStarted(call)
    }
  }

  /** A call that could still be withdrawn must be given up the moment that its caller says so. A lone call would pay for the tick. */
  #watchStarted(call: ClientCall): void {
    if (this.unsettledCalls > 1 && call.isPlainAndSent) this.#watch.watchSoon(call)
    else this.#watch.watch(call)
  }

  #retry(call: ClientCall): void {
    if (call.heedSignal()) return
    if (call.needsWatching) this.#watch.watch(call)
    this.#assign(call)
  }

  #expire(call: ClientCall): void {
    const wasNeverSent = call.leaveQueue !== undefined && !call.lostWith
    call.expire(wasNeverSent && this.#rotation.size === 0 ? this.#unavailable(call) : call.timedOut())
  }

  #unavailable(call: ClientCall): WeftError {
    const cause = this.#owner.lastError()
    const why = `no server was connected in ${call.timeoutMs ?? UNAVAILABLE_MS} ms, so the call was never sent`
    return errorAt(this.address, 'ERR_UNAVAILABLE', cause ? `${why}: ${cause.message}` : why, cause && { cause })
  }

  #assign(call: ClientCall): void {
    const session = this.#waiting.size === 0 ? this.#choose(call) : undefined
    if (session) {
      this.#send(call, session)
      return
    }
    call.keepRequest()
    this.#enqueue(call, this.#waiting)
    if (this.#rotation.size === 0) this.#timeWait(call)
    // Behind other calls that wait, it would find no room either.
    else if (this.#waiting.size === 1) this.#assignWaiting()
  }

  #enqueue(call: ClientCall, queue: Queue<ClientCall>): void {
    call.leaveQueue?.()
    const entry = queue.push(call)
    this.waitingCount++
    call.leaveQueue = () => {
      queue.remove(entry)
      this.waitingCount--
      call.leaveQueue = undefined
    }
  }

  #waitingCalls(): ClientCall[] {
    return [...this.#setAside.values(), this.#waiting].flatMap((queue) => [...queue.values()])
  }

  #send(call: ClientCall, session: ClientSession): void {
    const timeLeftMs = call.expiresAt === Infinity ? Infinity : call.expiresAt - this.#clock.now()
    // After a pause, a call can find room before its timer has fired.
    if (timeLeftMs <= 0 && call.leaveQueue) {
      this.#expire(call)
      return
    }
    call.leaveQueue?.()
    this.#rotation.noteStart()
    if (this.#rotation.size > 1) call.sentAt = this.#clock.now()
    session.start(call, timeLeftMs)
  }

  /** A call that went to a connection that has already ended could not be told from one that has run. */
  #choose(call: ClientCall): ClientSession | undefined {
    for (;;) {
      const session = this.#rotation.choose(call, this.unsettledCalls - this.waitingCount)
      session?.multiplexer.link.checkEnded()
      if (!session) this.#timeRest()
      if (!session?.multiplexer.link.hasEnded) return session
    }
  }

  /** Gives the waiting calls another chance when a server's rest ends. */
  #timeRest(): void {
    const { nextRestEnd } = this.#rotation
    if (nextRestEnd >= this.#restTimerAt) return
    this.#cancelRestTimer()
    this.#restTimerAt = nextRestEnd
    this.#cancelRestTimer = this.#clock.after(nextRestEnd - this.#clock.now(), () => {
      this.#restTimerAt = this.#rotation.nextRestEnd = Infinity
      this.#assignWaiting()
    })
  }

  #assignWaiting(): void {
    if (this.waitingCount === 0) return
    for (const [lane, queue] of this.#setAside) {
      this.#sendFrom(queue)
      if (queue.size === 0) this.#setAside.delete(lane)
    }
    for (let call = this.#sendFrom(this.#waiting); call; call = this.#sendFrom(this.#waiting)) {
      if (!this.#rotation.hasRoom) return
      const lane = `${call.isStream} ${call.method}`
      const queue = this.#setAside.get(lane) ?? new Queue()
      this.#setAside.set(lane, queue)
      this.#enqueue(call, queue)
    }
  }

  /** Sends a queue's calls in order. Returns the first that finds no room. */
  #sendFrom(queue: Queue<ClientCall>): ClientCall | undefined {
    for (let call = queue.first?.value; call; call = queue.first?.value) {
      const session = this.#choose(call)
      if (!session) return call
      this.#send(call, session)
    }
    return undefined
  }

  #timeWait(call: ClientCall): void {
    if (call.timeoutMs !== undefined) return
    const giveUp = () => call.fail(call.lostWith ?? this.#unavailable(call))
    call.cancelWaitTimer = afterRunning(this.#clock, UNAVAILABLE_MS, giveUp)
  }

  readonly #handleSettled = (call: ClientCall): void => {
    call.leaveQueue?.()
    stopTimingWait(call)
    this.unsettledCalls--
    if (this.unsettledCalls === 0) this.#owner.handleBusy(false)
  }

  failAll(reason: WeftError): void {
    for (const call of this.#waitingCalls()) call.fail(reason)
    for (const session of this.sessions) for (const call of session.calls()) call.fail(reason)
  }
}

function stopTimingWait(call: ClientCall): void {
  call.cancelWaitTimer?.()
  call.cancelWaitTimer = undefined
}
