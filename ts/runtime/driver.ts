// The JavaScript thread's turns at one engine. While traffic lasts it polls in each pass of the event loop; after that,
// the background thread wakes it.
import { performance } from 'node:perf_hooks'
import type { Core, ManagerSettings, Outcome } from '../binding'
import { nothing } from '../common/deadline'
import { errorOf, WeftError } from '../common/errors'
import { RESOLVED, type Settlers, settlers } from '../common/promises'
import { Queue } from '../common/queue'
import { type Cancel, keepAlive, nextPass, now } from '../common/timers'
import { native } from './native'
import { HAS_NEWS, IS_RESTING, NOTICES, type Status, statusIn } from './status'

/** A loop of resolved promises never reaches a timer, so after this long it is made to wait for a turn. */
const LONGEST_RUN_MS = 4
/** While traffic lasts, turns follow each other for this long before the event loop has its next pass. */
const PASS_MS = 0.1

const { nodeTiming } = performance

export interface Subject {
  notice(bits: number): void
  beforeExit(): void
}

/** Drivers with anything open. The rest may be collected, which stops their threads. */
const busy = new Set<Driver>()
let watchesExit = false

function watchExit(): void {
  if (watchesExit) return
  watchesExit = true
  process.on('beforeExit', () => {
    for (const driver of busy) for (const subject of driver.connections.values()) subject.beforeExit()
  })
  // `process.exit()` runs no cleanup hook, and libfabric's destructor must not meet a running thread.
  process.on('exit', () => {
    for (const driver of busy) driver.core.stop()
  })
}

/** Made outside the class, so that the addon's reference to it does not keep the driver alive. */
function waker(driver: WeakRef<Driver>): () => void {
  return () => driver.deref()?.wake()
}

export class Driver {
  readonly core: Core
  readonly hot: ReturnType<Core['hot']>
  readonly mailbox: Float64Array
  readonly connections = new Map<number, Subject>()
  readonly listeners = new Map<number, () => void>()
  /** The shared send pool, lent once for all connections. */
  sharedPages: ArrayBuffer | undefined
  /** Counts the passes of the event loop in which it has had turns. */
  passes = 0
  readonly #tasks = new Map<number, Settlers<Outcome>>()
  #nextTicket = 0
  readonly #whenIdle = new Queue<() => void>()
  #isScheduled = false
  #isFresh = false
  #isHurried = false
  #isInTurn = false
  #passBegan = 0
  #runningSince = 0
  #idleTime = 0
  #holds = 0
  #letExit: Cancel = nothing

  constructor(settings: ManagerSettings) {
    this.core = new native.Core(settings, waker(new WeakRef(this)))
    this.hot = this.core.hot()
    this.mailbox = new Float64Array(this.hot.mailbox)
    watchExit()
  }

  status(connection: number): Status {
    this.hot.status(connection)
    return statusIn(this.mailbox)
  }

  /** Call this after anything that may have done I/O. */
  poke(): void {
    this.#isFresh = true
    this.#schedule()
  }

  /** Runs `action` when polling next stops, or at the next turn that finds nothing. */
  whenIdle(action: () => void): void {
    this.#whenIdle.push(action)
    if (!this.#isInTurn) this.poke()
  }

  /** Runs `action` in the event loop's next pass, after a turn that does not linger. */
  soon(action: () => void): void {
    this.#isHurried = true
    this.poke()
    nextPass(action)
  }

  /** Whether JavaScript has kept the event loop waiting too long. */
  isOverdue(): boolean {
    const time = now()
    this.#runningSince ||= time
    return time - this.#runningSince > LONGEST_RUN_MS
  }

  /**
   * Takes a turn at once only if the event loop has slept since the last wake-up. Node makes up to a thousand such calls
   * in a row, and no timer or finalizer runs meanwhile.
   */
  wake(): void {
    if (this.#hasSlept()) this.#turn()
    else this.#schedule()
  }

  /** Sends what a connection's lane holds. */
  kick(connection: number): void {
    if (this.hot.kick(connection, this.#hasSlept())) this.poke()
  }

  /** Whether no turn is due, and the event loop has slept since this was last asked. That counts as a pass. */
  #hasSlept(): boolean {
    if (this.#isScheduled) return false
    const before = this.#idleTime
    this.#idleTime = nodeTiming.idleTime
    if (this.#idleTime !== before) this.#countPass()
    return this.#idleTime !== before
  }

  /** Has a turn taken in the event loop's next pass. */
  #schedule(): void {
    if (this.#isScheduled) return
    this.#isScheduled = true
    nextPass(this.#beginPass, this.#holds > 0)
    // The event loop would sleep before it ran an immediate that does not hold it.
    if (this.#holds === 0) this.core.wake()
  }

  #countPass(): void {
    this.passes++
    this.#runningSince = 0
  }

  readonly #beginPass = (): void => {
    this.#isScheduled = false
    this.#countPass()
    this.#passBegan = now()
    void RESOLVED.then(this.#turn)
  }

  /** A tick comes after every promise that the last turn settled, and all that those led to. */
  readonly #afterPromises = (): void => process.nextTick(this.#turnAgain)

  readonly #turnAgain = (): void => {
    if (this.#hasTimeForTurn()) void RESOLVED.then(this.#turn)
  }

  #hasTimeForTurn(): boolean {
    return !this.#isHurried && now() - this.#passBegan < PASS_MS
  }

  /** It runs as a microtask, so that whoever awaits a message runs straight after it. */
  readonly #turn = (): void => {
    const count = this.hot.spin(this.#isFresh, this.#isHurried)
    this.#isHurried = false
    this.#isFresh = false
    const { mailbox } = this
    const hasNews = mailbox[HAS_NEWS] !== 0
    const isResting = mailbox[IS_RESTING] !== 0
    this.#isInTurn = true
    for (let at = NOTICES; at < NOTICES + 2 * count; at += 2) this.connections.get(mailbox[at])?.notice(mailbox[at + 1])
    if (hasNews) this.#takeNews()
    this.#isInTurn = false
    if (count === 0 || isResting) for (let left = this.#whenIdle.size; left > 0; left--) this.#whenIdle.shift()?.()
    if (isResting) return
    this.#schedule()
    if (count > 0 && this.#hasTimeForTurn()) void RESOLVED.then(this.#afterPromises)
  }

  #takeNews(): void {
    // A mesh's dial ends only after its connection has been reported, and must be seen in that order.
    const outcomes = this.core.takeOutcomes()
    for (const id of this.core.takeNoticedListeners()) this.listeners.get(id)?.()
    for (const outcome of outcomes) {
      const task = this.#tasks.get(outcome.ticket)
      if (!task) this.discard(outcome)
      else if (outcome.failure) task.reject(errorOf(outcome.failure))
      else task.resolve(outcome)
      if (task) this.#forget(outcome.ticket)
    }
  }

  /** Gives up what a task opened. */
  discard({ id, addresses }: Outcome): void {
    if (addresses.length > 0) this.core.releaseListener(id)
    else this.core.release(id)
    this.poke()
  }

  /** Runs a task on the background thread. */
  async run(start: (ticket: number) => void, signal?: AbortSignal): Promise<Outcome> {
    signal?.throwIfAborted()
    const ticket = this.#nextTicket++ >>> 0
    start(ticket)
    const task = settlers<Outcome>()
    const abort = () => this.#cancel(ticket, signal?.reason)
    this.#tasks.set(ticket, task)
    this.hold()
    this.track()
    signal?.addEventListener('abort', abort)
    try {
      return await task.promise
    } finally {
      signal?.removeEventListener('abort', abort)
    }
  }

  #cancel(ticket: number, reason: unknown): void {
    const task = this.#tasks.get(ticket)
    if (!task) return
    this.core.cancel(ticket)
    task.reject(reason)
    this.#forget(ticket)
  }

  cancelTasks(): void {
    for (const ticket of this.#tasks.keys()) this.#cancel(ticket, managerClosed())
  }

  #forget(ticket: number): void {
    this.#tasks.delete(ticket)
    this.release()
    this.track()
  }

  /** Call this when connections or listeners have come or gone. */
  track(): void {
    if (this.connections.size + this.listeners.size + this.#tasks.size > 0) busy.add(this)
    else busy.delete(this)
  }

  /** Keeps the process alive until `release`. */
  hold(): void {
    if (this.#holds++ === 0) this.#letExit = keepAlive()
  }

  release(): void {
    if (--this.#holds === 0) this.#letExit()
  }
}

export function managerClosed(): WeftError {
  return new WeftError('the manager is closed', { code: 'ERR_CLOSED' })
}
