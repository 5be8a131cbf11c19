// The memory that the large frames of one connection, or of one publisher, are sent from.
import type { StagedMessage, Staging } from '../binding'
import type { Stager } from '../channels/body'
import type { Driver } from '../runtime/driver'

export class NativeStager implements Stager {
  readonly #driver: Driver
  #staging: Staging | undefined
  #isInFiles = false

  constructor(driver: Driver) {
    this.#driver = driver
  }

  /** It is opened when it is first needed, as most connections send nothing large. */
  get staging(): Staging {
    this.#staging ??= this.#driver.core.streams.openStaging(this.#isInFiles)
    return this.#staging
  }

  /** From now on it stages in files, which peers on this host can read. */
  useFiles(): void {
    if (!this.#isInFiles) this.free()
    this.#isInFiles = true
  }

  stage(parts: readonly Uint8Array[]): StagedMessage {
    return this.staging.stage(parts)
  }

  free(): void {
    this.#staging?.free()
    this.#staging = undefined
  }
}
