// Promises for what runs on the background thread: listening and dialling.
import type { Core, Outcome } from '../binding'
import { errorOf } from '../common/errors'
import { type Deferred, deferred } from '../common/promises'
import { watchSignal } from '../common/signals'
import type { Calls } from './calls'
import type { Driver } from './driver'

/** Has the addon start a task with this number. */
export type StartTask = (core: Pick<Calls, 'control'>, task: number) => void

export class Tasks {
  readonly #core: Core
  readonly #calls: Calls
  readonly #driver: Driver
  readonly #running = new Map<number, { result: Deferred<Outcome>; keepsAlive: boolean }>()
  #nextNumber = 0

  constructor(core: Core, calls: Calls, driver: Driver) {
    this.#core = core
    this.#calls = calls
    this.#driver = driver
  }

  get size(): number {
    return this.#running.size
  }

  async run(start: StartTask, signal?: AbortSignal, keepsAlive = true): Promise<Outcome> {
    signal?.throwIfAborted()
    const task = this.#nextNumber
    this.#nextNumber = (task + 1) >>> 0
    start(this.#calls, task)
    const result = deferred<Outcome>()
    this.#running.set(task, { result, keepsAlive })
    if (keepsAlive) this.#driver.ref()
    this.#driver.checkInUse()
    const stopListening = signal && watchSignal(signal, () => this.#cancel(task, signal.reason))
    try {
      return await result.promise
    } catch (error) {
      // It was made in a poll, and from here its stack is the caller's.
      if (error instanceof Error && error !== signal?.reason) Error.captureStackTrace(error)
      throw error
    } finally {
      stopListening?.()
    }
  }

  settle(outcome: Outcome): void {
    const result = this.#remove(outcome.task)
    if (!result) this.discard(outcome)
    else if (outcome.failure) result.reject(errorOf(outcome.failure))
    else result.resolve(outcome)
  }

  /** Gives up what a task has opened. */
  discard({ id, addresses }: Outcome): void {
    if (id === undefined) return
    if (addresses.length > 0) this.#driver.releaseListener(id)
    else this.#driver.releaseConnection(id)
  }

  cancelAll(reason: () => Error): void {
    for (const task of this.#running.keys()) this.#cancel(task, reason())
  }

  #cancel(task: number, reason: unknown): void {
    this.#core.cancelTask(task)
    this.#remove(task)?.reject(reason)
  }

  #remove(task: number): Deferred<Outcome> | undefined {
    const running = this.#running.get(task)
    if (!running) return undefined
    this.#running.delete(task)
    if (running.keepsAlive) this.#driver.unref()
    this.#driver.checkInUse()
    return running.result
  }
}
