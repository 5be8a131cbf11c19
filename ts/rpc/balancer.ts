// Gives each call to the connected server with the fewest under way, and holds calls while none has room.
import { errorAt, type WeftError } from '../common/errors'
import { Queue } from '../common/queue'
import type { Cancel } from '../common/timers'
import type { Address } from '../common/types'
import type { Clock, Link } from '../frames/link'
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
  readonly #sessions = new Set<ClientSession>()
  #ready: ClientSession[] = []
  /** Where the search for a server starts, so that equally loaded ones take turns. */
  #turn = 0
  readonly #waiting = new Queue<ClientCall>()
  /** Those of the waiting calls that have no deadline, while no server is connected. */
  readonly #waitingWithoutDeadline = new Set<ClientCall>()
  #cancelTimer: Cancel | undefined

  constructor(clock: Clock, owner: BalancerOwner) {
    this.#clock = clock
    this.#owner = owner
  }

  addSession(link: Link, maxBytes: number, observer: SessionObserver): ClientSession {
    const session = new ClientSession(link, maxBytes, {
      handleReady: () => {
        this.address = link.remoteAddress
        this.#ready.push(session)
        this.#stopTimingWaits()
        this.#assignWaiting()
        observer.handleReady()
      },
      handleRoom: () => this.#assignWaiting(),
      handleRetired: (error) => {
        const wasLast = this.#ready.length === 1 && this.#ready[0] === session
        this.#ready = this.#ready.filter((other) => other !== session)
        if (wasLast) for (const call of this.#waiting.values()) this.#timeWait(call)
        observer.handleRetired(error)
      },
      handleClosed: (retries) => {
        this.#sessions.delete(session)
        for (const call of retries) this.#assign(call)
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
    } else if (this.#waiting.size >= MOST_WAITING) {
      call.fail(errorAt(this.address, 'ENOMEM', `${MOST_WAITING} calls are waiting for a server; await some of them`))
    } else {
      if (timeoutMs !== undefined && timeoutMs !== Infinity) this.#watchDeadline(call, timeoutMs)
      this.#assign(call)
    }
  }

  #watchDeadline(call: ClientCall, timeoutMs: number): void {
    const expire = () => {
      const wasNeverSent = call.waiting !== undefined && !call.lostWith
      call.expire(wasNeverSent && this.#ready.length === 0 ? this.#unavailable(call) : call.timedOut())
    }
    const [cancel, stopWatchingSignal] = [this.#clock.after(timeoutMs, expire), call.stopWatching]
    call.expiresAt = this.#clock.now() + timeoutMs
    call.stopWatching = () => {
      cancel()
      stopWatchingSignal()
    }
  }

  #unavailable(call: ClientCall): WeftError {
    const cause = this.#owner.lastError()
    const why = `no server was connected in ${call.timeoutMs ?? UNAVAILABLE_MS} ms, so the call was never sent`
    return errorAt(this.address, 'ERR_UNAVAILABLE', cause ? `${why}: ${cause.message}` : why, cause && { cause })
  }

  #assign(call: ClientCall): void {
    const session = this.#waiting.size === 0 ? this.#leastLoaded() : undefined
    if (session) {
      this.#send(call, session)
      return
    }
    call.keepRequest()
    call.waiting = this.#waiting.push(call)
    if (this.#ready.length === 0) this.#timeWait(call)
  }

  #send(call: ClientCall, session: ClientSession): void {
    session.start(call, call.expiresAt === Infinity ? Infinity : call.expiresAt - this.#clock.now())
  }

  #leastLoaded(): ClientSession | undefined {
    const ready = this.#ready
    let best: ClientSession | undefined
    this.#turn = this.#turn + 1 < ready.length ? this.#turn + 1 : 0
    for (let step = 0; step < ready.length; step++) {
      const session = ready[(this.#turn + step) % ready.length]
      if (session.hasRoom && (!best || session.load < best.load)) best = session
    }
    return best
  }

  #assignWaiting(): void {
    while (this.#waiting.size > 0) {
      const session = this.#leastLoaded()
      if (!session) break
      const call = this.#waiting.shift() as ClientCall
      call.waiting = undefined
      this.#send(call, session)
    }
  }

  /** They all wait equally long, so the oldest is the next to give up, and one timer serves them all. */
  #timeWait(call: ClientCall): void {
    if (call.timeoutMs !== undefined) return
    call.waitingSince = this.#clock.now()
    this.#waitingWithoutDeadline.add(call)
    this.#cancelTimer ??= this.#clock.after(UNAVAILABLE_MS, this.#failOverdue)
  }

  readonly #failOverdue = (): void => {
    this.#cancelTimer = undefined
    for (const call of this.#waitingWithoutDeadline) {
      const leftMs = call.waitingSince + UNAVAILABLE_MS - this.#clock.now()
      if (leftMs > 0) {
        this.#cancelTimer = this.#clock.after(leftMs, this.#failOverdue)
        return
      }
      call.fail(call.lostWith ?? this.#unavailable(call))
    }
  }

  #stopTimingWaits(): void {
    this.#waitingWithoutDeadline.clear()
    this.#cancelTimer?.()
    this.#cancelTimer = undefined
  }

  readonly #handleSettled = (call: ClientCall): void => {
    if (call.waiting) {
      this.#waiting.remove(call.waiting)
      this.#waitingWithoutDeadline.delete(call)
      if (this.#waitingWithoutDeadline.size === 0) this.#stopTimingWaits()
    }
    this.unsettledCalls--
    if (this.unsettledCalls === 0) this.#owner.handleBusy(false)
  }

  failAll(reason: WeftError): void {
    for (const call of this.#waiting.drain()) call.fail(reason)
    for (const session of this.#sessions) for (const call of session.calls()) call.fail(reason)
  }
}
