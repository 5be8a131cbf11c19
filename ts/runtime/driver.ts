// Polls one engine from the JavaScript thread: in each iteration of the event loop while spinning pays, and otherwise when
// traffic wakes the loop. If this thread is blocked, the background thread polls, and wakes it when there are notices.
import { performance } from 'node:perf_hooks'
import { type Core, type ManagerSettings, type ManagerStats, type Overflow, Slot } from '../binding'
import { nothing } from '../common/deadline'
import { RESOLVED } from '../common/promises'
import { Queue } from '../common/queue'
import { IS_NODE } from '../common/runtime'
import { type Cancel, keepProcessAlive, nextIteration, now } from '../common/timers'
import { type Calls, callsOf } from './calls'
import { setInUse } from './exit'
import { native } from './native'
import { readStatus, type Status } from './status'
import { Tasks } from './tasks'

/** A loop of resolved promises never reaches a timer, so after this long it is made to wait for the event loop. */
export const LONGEST_RUN_MS = 4
/** While traffic lasts, polls follow each other for this long before the event loop has its next iteration. */
const ITERATION_MS = 0.1
/** Time in which the thread has yielded its core does not count towards that, up to this much. */
const MOST_YIELDED_MS = 0.4

const { nodeTiming } = performance

type FastCalls = ReturnType<Core['fastCalls']>

/** The addon's calls that need no poll afterwards. The others can be reached only through `Driver.update`. */
interface Queries {
  control: Pick<Calls['control'], 'memberAt' | 'nextListenerEvent' | 'renewCertificates' | 'setBacklog'>
  connections: Pick<
    Calls['connections'],
    | 'bytesSent'
    | 'checkLostSend'
    | 'describe'
    | 'failure'
    | 'hasForeignRail'
    | 'pageCursor'
    | 'progress'
    | 'sendPool'
    | 'stats'
    | 'takeRailChange'
    | 'watchForStall'
  >
  remote: Pick<Calls['remote'], 'checkSend' | 'revocationsEnded' | 'takeReports'>
  streams: Pick<Calls['streams'], 'firstUnsent' | 'openStaging' | 'takeStreamNews'>
}

export interface ConnectionHandler {
  /** `bits` are the addon's `Notice`s. */
  handleNotices(bits: number): void
  beforeExit(): void
}

/** Made outside the class, so that the addon's reference to it does not keep the driver alive. */
function waker(driver: WeakRef<Driver>): () => void {
  return () => driver.deref()?.wake()
}

export class Driver {
  readonly core: Queries
  readonly fastCalls: Pick<FastCalls, 'takeDelivery' | 'forgetBatch'>
  /** What the last fast call has left, by `Slot`. */
  readonly results: Float64Array
  readonly tasks: Tasks
  /** The shared send pool, which is viewed once for all connections. */
  sharedSendPool: ArrayBuffer | undefined
  /** Counts the iterations of the event loop in which it has polled. */
  iterations = 0
  /** The addon has made ArrayBuffers since the last `offerCollection`. */
  hasNewExternalBuffers = false
  readonly #core: Core
  readonly #calls: Calls
  readonly #fastCalls: FastCalls
  readonly #connections = new Map<number, ConnectionHandler>()
  readonly #listeners = new Map<number, () => void>()
  readonly #whenIdle = new Queue<() => void>()
  #isScheduled = false
  /** JavaScript has sent or read since the last poll. */
  #hasActed = false
  /** Something waits for the next iteration, so the next poll must not spin. */
  #pollsOnce = false
  #isDispatching = false
  /** The poll that is scheduled is that of `#afterReadable`. */
  #isHandlingReadable = false
  #iterationBegan = 0
  #yieldedMs = 0
  #runningSince = 0
  #idleTime = 0
  #refs = 0
  #letExit: Cancel = nothing

  constructor(settings: ManagerSettings) {
    this.#core = new native.Core(settings, waker(new WeakRef(this)))
    this.core = this.#calls = callsOf(this.#core)
    this.fastCalls = this.#fastCalls = this.#core.fastCalls()
    this.results = new Float64Array(this.#fastCalls.results)
    this.tasks = new Tasks(this.#core, this.#calls, this)
    // Bun and Deno export libuv's names, but Bun's `uv_poll_init` aborts. There, the background thread does all the sleeping.
    if (IS_NODE) this.#core.watch(this.#handleReadable, this.#afterReadable)
  }

  /** Makes a call that may give the engine something to do, and has a poll follow. */
  update<T>(change: (core: Calls) => T): T {
    this.#pollSoon()
    return change(this.#calls)
  }

  /** Copies a message. Returns how many bytes were taken, or `Taken.NoRoom`. */
  send(connection: number, data: Uint8Array, tag: number, overflow: Overflow): number {
    try {
      return this.#fastCalls.send(connection, data, tag, overflow)
    } finally {
      this.#pollSoon()
    }
  }

  /** Sends what a connection's open page holds. */
  sendPacked(connection: number): void {
    const hasSlept = this.#noteSleep()
    const mustPoll = this.#fastCalls.sendPacked(connection, hasSlept)
    if (mustPoll) this.#pollSoon()
  }

  /** Has what is packed from now on wait for the next poll. */
  cork(connection: number): void {
    this.#fastCalls.cork(connection)
    this.#pollSoon()
  }

  /** Gives window back to a connection's peer. */
  consume(connection: number, charge: number): void {
    const mustPoll = this.#fastCalls.consume(connection, charge)
    if (mustPoll) this.#pollSoon()
  }

  managerStats(): ManagerStats {
    return this.#core.managerStats()
  }

  status(connection: number): Status {
    this.#fastCalls.status(connection)
    return readStatus(this.results)
  }

  /**
   * Lets V8 free the messages that have been handled. V8 asks whether young buffers are worth a quick collection only as it allocates
   * a buffer itself. Otherwise it waits for 64 MB of the addon's, and then collects the whole heap.
   *
   * Call it between messages. A large message that is in use during the collection is freed too late to keep V8 below that limit.
   */
  offerCollection(): void {
    if (this.hasNewExternalBuffers) new ArrayBuffer(1)
    this.hasNewExternalBuffers = false
  }

  /** Runs `action` when polling next stops, or after the next poll that finds nothing. */
  whenIdle(action: () => void): void {
    this.#whenIdle.push(action)
    if (!this.#isDispatching) this.#pollSoon()
  }

  /** Runs `action` in the event loop's next iteration, after a poll that does not spin. */
  soon(action: () => void): void {
    this.#pollsOnce = true
    this.#pollSoon()
    nextIteration(action)
  }

  /** Whether JavaScript has kept the event loop waiting too long, counted from the iteration's first call of this. */
  shouldYield(): boolean {
    const time = now()
    this.#runningSince ||= time
    return time - this.#runningSince > LONGEST_RUN_MS
  }

  /**
   * For the background thread. It polls at once only if the event loop has slept since the last wake-up: Node makes up to
   * a thousand such calls in a row, and no timer or finalizer runs meanwhile.
   */
  wake(): void {
    const hasSlept = this.#noteSleep()
    if (hasSlept) this.#poll()
    else this.#schedule()
  }

  /** Returns whether no poll is scheduled, and the event loop has slept since the last call. That counts as an iteration. */
  #noteSleep(): boolean {
    if (this.#isScheduled) return false
    const before = this.#idleTime
    this.#idleTime = nodeTiming.idleTime
    if (this.#idleTime !== before) this.#countIteration()
    return this.#idleTime !== before
  }

  #pollSoon(): void {
    this.#hasActed = true
    this.#schedule()
  }

  /** Has it poll in the event loop's next iteration. */
  #schedule(): void {
    if (this.#isScheduled) return
    this.#isScheduled = true
    nextIteration(this.#beginIteration, this.#refs > 0)
    // The event loop would sleep before it ran an immediate that does not keep it alive.
    if (this.#refs === 0) this.#core.wake()
  }

  #countIteration(): void {
    this.iterations++
    this.#yieldedMs = 0
    this.#runningSince = 0
  }

  readonly #beginIteration = (): void => {
    this.#isScheduled = false
    this.#countIteration()
    this.#iterationBegan = now()
    void RESOLVED.then(this.#poll)
  }

  /** Traffic has woken the event loop. A poll that is scheduled already comes in this same iteration. */
  readonly #handleReadable = (): void => {
    if (this.#isScheduled) return
    this.#isScheduled = this.#isHandlingReadable = true
    this.#countIteration()
    this.#dispatch(this.#fastCalls.pollWhenWoken())
  }

  /** This costs far less than an immediate, and is as late: the promises that the traffic settled have run. */
  readonly #afterReadable = (): void => {
    if (!this.#isHandlingReadable) return
    this.#isScheduled = this.#isHandlingReadable = false
    this.#iterationBegan = now()
    this.#poll()
  }

  /** A tick comes after every promise that the last poll settled, and all that those led to. */
  readonly #pollAfterPromises = (): void => process.nextTick(this.#pollAgain)

  readonly #pollAgain = (): void => {
    const ownMs = now() - this.#iterationBegan - Math.min(this.#yieldedMs, MOST_YIELDED_MS)
    const hasTime = !this.#pollsOnce && ownMs < ITERATION_MS
    if (hasTime) void RESOLVED.then(this.#poll)
  }

  /** It runs as a microtask, so that whoever awaits a message runs straight after it. */
  readonly #poll = (): void => {
    this.offerCollection()
    const count = this.#fastCalls.busyPoll(this.#hasActed, this.#pollsOnce)
    this.#pollsOnce = false
    this.#hasActed = false
    this.#yieldedMs += this.results[Slot.MicrosecondsYielded] / 1000
    const isPaused = this.results[Slot.IsPaused] !== 0
    this.#dispatch(count)
    if (count === 0 || isPaused) {
      for (let left = this.#whenIdle.size; left > 0; left--) this.#whenIdle.shift()?.()
    }
    if (isPaused) return
    this.#schedule()
    if (count > 0 && !this.#pollsOnce) void RESOLVED.then(this.#pollAfterPromises)
  }

  /** Passes on what a poll has left in the results. */
  #dispatch(notices: number): void {
    const { results } = this
    const hasEvents = results[Slot.HasEvents] !== 0
    this.#isDispatching = true
    for (let at = Slot.FirstNotice; at < Slot.FirstNotice + 2 * notices; at += 2) {
      this.#connections.get(results[at])?.handleNotices(results[at + 1])
    }
    if (hasEvents) this.#dispatchEvents()
    this.#isDispatching = false
  }

  #dispatchEvents(): void {
    // A mesh's dial ends only after its connection has been reported, and must be seen in that order.
    const outcomes = this.#core.takeOutcomes()
    for (const id of this.#calls.control.takeListenersWithEvents()) this.#listeners.get(id)?.()
    for (const outcome of outcomes) this.tasks.settle(outcome)
  }

  addConnection(id: number, handler: ConnectionHandler): void {
    this.#connections.set(id, handler)
    this.checkInUse()
  }

  /** The engine forgets it too. */
  releaseConnection(id: number): void {
    this.update((core) => core.connections.release(id))
    this.#connections.delete(id)
    this.checkInUse()
  }

  addListener(id: number, handleEvents: () => void): void {
    this.#listeners.set(id, handleEvents)
    this.checkInUse()
  }

  /** The engine forgets it too. */
  releaseListener(id: number): void {
    this.update((core) => core.control.releaseListener(id))
    this.#listeners.delete(id)
    this.checkInUse()
  }

  checkInUse(): void {
    setInUse(this, this.#connections.size + this.#listeners.size + this.tasks.size > 0)
  }

  /** Keeps the process alive until `unref`. */
  ref(): void {
    this.#refs++
    if (this.#refs === 1) this.#letExit = keepProcessAlive()
  }

  unref(): void {
    this.#refs--
    if (this.#refs === 0) this.#letExit()
  }

  beforeExit(): void {
    for (const handler of this.#connections.values()) handler.beforeExit()
  }

  /** Sends what has been packed, then closes everything and ends the background thread. */
  stop(): void {
    this.#core.stop()
  }
}
