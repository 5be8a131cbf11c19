// Gives each call to the connected server with the fewest under way, and holds calls while none has room.

import type { Link } from '../channels/link'
import { afterRunning, type Clock } from '../common/clock'
import { errorAt, type WeftError } from '../common/errors'
import { Queue } from '../common/queue'
import type { Address } from '../common/types'
import { CallWatch } from './call-watch'
import { type CallTerms, ClientCall } from './client-call'
import { ClientSession } from './client-session'

/** How long a call with no deadline waits while no server is connected. */
const UNAVAILABLE_MS = 10_000
const MOST_WAITING = 2 ** 20

export interface BalancerOwner {
  /** Why the last dial failed, or the last connection. */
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
  /** Of the server that was last connected. Errors name it until a call has been given to one. */
  address!: Address
  readonly #clock: Clock
  readonly #owner: BalancerOwner
  readonly #watch: CallWatch
  readonly #sessions = new Set<ClientSession>()
  #ready: ClientSession[] = []
  /** The index of the server that was chosen last. The search starts after it, so that equally loaded servers take turns. */
  #lastChosen = 0
  /** The calls that wait while no server has room for any call, in order. */
  readonly #waiting = new Queue<ClientCall>()
  /** By lane, the calls that wait only because their own method has no room. They hold up no other method's. */
  readonly #setAside = new Map<string, Queue<ClientCall>>()
  #waitingCount = 0

  constructor(clock: Clock, owner: BalancerOwner) {
    this.#clock = clock
    this.#owner = owner
    this.#watch = new CallWatch(clock, (call) => this.#expire(call))
  }

  addSession(link: Link, maxBytes: number, observer: SessionObserver): ClientSession {
    const session = new ClientSession(link, maxBytes, {
      handleReady: () => {
        this.address = link.remoteAddress
        this.#ready.push(session)
        if (this.#ready.length === 1) for (const call of this.#waitingCalls()) stopTimingWait(call)
        this.#assignWaiting()
        observer.handleReady()
      },
      handleRoom: () => this.#assignWaiting(),
      handleRetired: (error) => {
        const wasLast = this.#ready.length === 1 && this.#ready[0] === session
        this.#ready = this.#ready.filter((other) => other !== session)
        if (wasLast) for (const call of this.#waitingCalls()) this.#timeWait(call)
        observer.handleRetired(error)
      },
      handleClosed: (retries) => {
        this.#sessions.delete(session)
        for (const call of retries) this.#retry(call)
      },
    })
    this.#sessions.add(session)
    return session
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
      call.expire(this.#ready.length > 0 ? call.timedOut() : this.#unavailable(call))
    } else if (this.#waitingCount >= MOST_WAITING) {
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
    call.expire(wasNeverSent && this.#ready.length === 0 ? this.#unavailable(call) : call.timedOut())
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
    if (this.#ready.length === 0) this.#timeWait(call)
    else this.#assignWaiting()
  }

  #enqueue(call: ClientCall, queue: Queue<ClientCall>): void {
    call.leaveQueue?.()
    const entry = queue.push(call)
    this.#waitingCount++
    call.leaveQueue = () => {
      queue.remove(entry)
      this.#waitingCount--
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
    session.start(call, timeLeftMs)
  }

  /** A call that went to a connection that has already ended could not be told from one that has run. */
  #choose(call: ClientCall): ClientSession | undefined {
    for (;;) {
      const session = this.#leastLoaded(call)
      session?.multiplexer.link.checkEnded()
      if (!session?.multiplexer.link.hasEnded) return session
    }
  }

  #leastLoaded(call: ClientCall): ClientSession | undefined {
    const ready = this.#ready
    const first = this.#lastChosen + 1
    let best: ClientSession | undefined
    for (let step = 0; step < ready.length; step++) {
      const index = (first + step) % ready.length
      const session = ready[index]
      if ((best && session.load >= best.load) || !session.hasRoomFor(call)) continue
      best = session
      this.#lastChosen = index
    }
    return best
  }

  #assignWaiting(): void {
    if (this.#waitingCount === 0) return
    for (const [lane, queue] of this.#setAside) {
      this.#sendFrom(queue)
      if (queue.size === 0) this.#setAside.delete(lane)
    }
    for (let call = this.#sendFrom(this.#waiting); call; call = this.#sendFrom(this.#waiting)) {
      if (!this.#ready.some((session) => session.hasRoom)) return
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
    for (const session of this.#sessions) for (const call of session.calls()) call.fail(reason)
  }
}

function stopTimingWait(call: ClientCall): void {
  call.cancelWaitTimer?.()
  call.cancelWaitTimer = undefined
}
